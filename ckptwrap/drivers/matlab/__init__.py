"""MATLAB and Octave scripts that use the ckpt_ helpers, compiled or not."""
