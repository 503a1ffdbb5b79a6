#!/bin/sh
# The usual shape of a pool job: unpack an environment, run the script, pack the results.
set -e
mkdir python
tar -xzf python.tar.gz -C python
rm python.tar.gz
export PATH="$PWD/python/bin:$PATH"
python3 ising.py "$1"
gzip -n magnetisation.csv
