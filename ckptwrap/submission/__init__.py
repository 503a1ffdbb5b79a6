"""The submit side: reading, checking and rewriting submit files; job logs; the spool."""
