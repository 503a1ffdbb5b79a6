% A random walk of many particles. Only the two ckpt_ calls are not ordinary MATLAB.
rng(1);
steps = 3000;
positions = zeros(10000, 3);
out = fopen('spread.txt', 'w');
for k = ckpt_range(1:steps)
  positions = positions + randn(size(positions));
  fprintf(out, '%d %.17g\n', k, mean(sum(positions .^ 2, 2)));
  ckpt_point(k);
end
fclose(out);
dlmwrite('positions.csv', positions, 'precision', 17);
