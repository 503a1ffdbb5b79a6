function values = ckpt_range(values)
%CKPT_RANGE The values that a FOR loop has yet to run over.
%   for k = ckpt_range(1:n)
%     ...
%     ckpt_point(k);
%   end
%
%   When the job resumes, this restores the workspace. Without ckptwrap it
%   returns its argument.
if ckpt_loops('enter', dbstack(1), {values})
  evalin('caller', ckpt_loops('statement', evalin('caller', 'whos()')));
  evalin('caller', ckpt_loops('restoring'));
  values = ckpt_loops('remaining');
end
end
