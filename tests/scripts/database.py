"""Keeps a database open throughout, which no snapshot can hold."""

import sqlite3

connection = sqlite3.connect("results.db")
connection.execute("create table results (n, square)")
for n in range(18):
    connection.execute("insert into results values (?, ?)", (n, n * n))
    connection.commit()
    print(n)
connection.close()
