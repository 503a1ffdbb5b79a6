function tick(varargin)
% Prints a line. At the call that EVICT_AT numbers, it has the job evicted.
persistent count
count = sum([count 1]);
fprintf('%s\n', num2str([varargin{:}], 17));
if count == str2double(getenv('EVICT_AT'))
  kill(getppid(), SIG().TERM);
  started = tic;
  while isempty(glob(fullfile('.ckptwrap-*', 'request'))) && toc(started) < 2
    pause(0.002);
  end
  pause(0.03);  % ckpt_point does not look for a request more often than this
end
end
