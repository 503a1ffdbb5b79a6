function every_kind()
% Every kind of state and of loop that ckptwrap restores. The self-test runs it.
global total
total = 0;
rng(7);
matrix = rand(200);
waves = complex(single(randn(100)), single(0));
counts = intmax('int64') - int64(1:3);
mask = matrix > 0.5;
thin = sparse([1 900], [2 800], [1i 2]);
words = {'plain', 'Ångström 温度', '', {1, {2}}};
people = struct('name', {'a', 'b'}, 'data', {zeros(100), []});
table = containers.Map();
alias = table;
scale = @(x) x * 2;
unit = eye(3);
steps = fopen('steps.txt', 'w');
numbers = fopen('numbers.bin', 'w', 'ieee-be');

for k = ckpt_range([5 3 9 3 1 8 2 7])
  matrix = matrix * 0.5 + rand(200);
  waves(k) = waves(k) + 1i;
  counts = counts - 1;
  mask(k) = ~mask(k);
  thin(k, k) = randn();
  words{2} = [words{2} 'é'];
  people(1).data(k) = randi(100);
  table(sprintf('key%d', k)) = rand();
  offset = rand();
  scale = @(x) scale(x) + offset;
  report(steps, numbers, k, scale(1) + double(alias.Count));
  ckpt_point(k);
end

between = rand() + matrix(1);
fprintf(steps, 'between %.17g\n', between);
for outer = ckpt_range(10:-3:1)
  between = between + rand();
  between = between + inner_loop(steps, numbers, outer);
  log_file = fopen('rounds.log', 'a');
  fprintf(log_file, '%d %.17g\n', outer, between);
  fclose(log_file);
  ckpt_point(outer);
end

change = 1;
ckpt_resume();
while change > 1e-3
  change = change * (0.4 + 0.1 * rand());
  report(steps, numbers, 0, change);
  ckpt_point();
end
fclose(steps);
fclose(numbers);

final = fopen('final.txt', 'w');
fprintf(final, '%.17g\n', total, between, sum(matrix(:)), imag(sum(waves(:))), nnz(mask), scale(2));
fprintf(final, '%.17g\n', abs(nonzeros(thin)), people(1).data(1:9), cell2mat(values(alias)));
fprintf(final, '%.17g\n', rand());
fprintf(final, '%d\n', counts, isreal(waves), size(people), size(words{3}), unit * [1; Inf; 1]);
fprintf(final, '%s\n', words{2}, class(waves), class(mask));
fclose(final);
end

function result = inner_loop(steps, numbers, outer)
result = 0;
for j = ckpt_range(1:4)
  result = result + outer * randn();
  report(steps, numbers, j, result);
  ckpt_point(j);
end
end

function report(steps, numbers, index, value)
global total
total = total + value;
fprintf(steps, '%d %.17g\n', index, value);
fwrite(numbers, value, 'double');
fprintf('step %d\n', index);
pause(0.03);
end
