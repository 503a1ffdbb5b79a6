% Frozen, with the checkpoint beside it: an edit here would be refused.
rand('state', 1);
out = fopen('out', 'w');
table = containers.Map();
field = rand(2);
for i = ckpt_range(1:2)
  table(num2str(i)) = rand();
  ckpt_point(i);
end
for j = ckpt_range(1:4)
  field = field + rand(2);
  scale = @(x) x * j;
  fprintf(out, '%.17g\n', scale(field(1)) + table('2'));
  tick(j);
  ckpt_point(j);
end
fclose(out);
