"""Starts the agent in the job's Python, and hides the variables that brought it there.

Any Python that a job's script starts will load this, however old, so the syntax is plain.
"""

import os
import site
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def _restore_search_path():  # type: () -> None
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    rest = os.pathsep.join(each for each in entries if each != _HERE)
    sys.path[:] = [each for each in sys.path if each != _HERE]
    if rest:
        os.environ["PYTHONPATH"] = rest
    elif _HERE in entries:
        del os.environ["PYTHONPATH"]
        if "" in entries and os.getcwd() in sys.path:
            sys.path.remove(os.getcwd())


def _restore_user_site():  # type: () -> None
    if "/.ckptwrap" in os.environ.get("PYTHONUSERBASE", ""):
        ours = site.getusersitepackages()
        del os.environ["PYTHONUSERBASE"]
        site.USER_BASE = site.USER_SITE = None
        theirs = site.getusersitepackages()
        if ours in sys.path:
            index = sys.path.index(ours)
            sys.path[index : index + 1] = [theirs] if os.path.isdir(theirs) else []
            site.addsitedir(theirs) if os.path.isdir(theirs) else None


def _start():  # type: () -> None
    address = os.environ.pop("CKPTWRAP_AGENT", "")
    saved_by = os.environ.pop("CKPTWRAP_SAVED_BY", "")
    if os.environ.get("PYTHONHASHSEED") == os.environ.pop("CKPTWRAP_HASH_SEED", ""):
        del os.environ["PYTHONHASHSEED"]
    _restore_search_path()
    _restore_user_site()
    if address and sys.version_info[:2] >= (3, 9):
        sys.path.insert(0, _HERE.rsplit(os.sep, 4)[0])
        __import__("ckptwrap")
        del sys.path[0]
        from ckptwrap.agents.python.agent import Agent

        Agent(address)
    elif saved_by:
        version = sys.version.split()[0]
        sys.stderr.write("ckptwrap: the checkpoint needs " + saved_by + ", not " + version + "\n")
        sys.stderr.flush()
        os._exit(125)

    # The module of this name that we stand in front of, if there is one.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_start()
