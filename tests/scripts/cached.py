"""Computes in an `except` block, in a folder of its own, and saves by rename."""

import atexit
import os
import pickle
import signal
import sys

os.makedirs("work")
os.chdir("work")
os.environ["UNITS"] = "kelvin"
atexit.register(print, "at exit")
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
try:
    with open("table.pickle", "rb") as file:
        table = pickle.load(file)
except FileNotFoundError:
    table = []
    for n in range(20):
        table.append(n**3)
        with open("table.tmp", "wb") as file:
            pickle.dump(table, file)
        os.replace("table.tmp", "table.pickle")
        print(n, os.environ["UNITS"], sys.exc_info()[1])
finally:
    print("finally")
