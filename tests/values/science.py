import io, zlib
import matplotlib.pyplot as plt
import sympy

x, y = sympy.symbols("x y")
factored = sympy.factor(2 * x + 2 * y)
figure, axes = plt.subplots(figsize=(2, 2), dpi=30)
image = axes.imshow([[0, 1]]); bar = figure.colorbar(image)
image.set_clim(0, 3); picture = io.BytesIO(); plt.savefig(picture, format="raw")
print(factored, factored.expand(), bar.ax.get_ylim(), zlib.crc32(picture.getvalue()))
