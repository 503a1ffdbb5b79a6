"""Streams a table and a compressed text, a line at a time."""

import csv
import gzip
import os
from collections import Counter

with open("table.csv", "w", encoding="utf-8", newline="") as file:
    csv.writer(file).writerows([("n", "name"), *((n, f"é{n % 7}" * 9) for n in range(3000))])
with gzip.open("reads.gz", "wt") as file:
    file.writelines(f"{'ACGT'[n % 4] * (n % 50)}\n" for n in range(3000))

counts = Counter()
with open("table.csv", encoding="utf-8") as table, gzip.open("reads.gz", "rt") as reads:
    reader = csv.DictReader(table)
    for row, read in zip(reader, reads):
        counts[row["name"], read[0]] += len(read)
        if int(row["n"]) % 140 == 0:
            print(reader.line_num, counts.most_common(1))
os.remove("reads.gz")
