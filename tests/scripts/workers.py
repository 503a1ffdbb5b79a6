"""Keeps a pool of processes throughout, which no snapshot can hold."""

from multiprocessing import Pool

if __name__ == "__main__":
    with Pool(2) as pool, open("sums.txt", "a") as out:
        for n in range(18):
            out.write(f"{sum(pool.map(abs, range(-n, 0)))}\n")
            print(n)
