function resumed = ckpt_resume()
%CKPT_RESUME Marks the start of a WHILE loop.
%   ckpt_resume();
%   while change > tolerance
%     ...
%     ckpt_point();
%   end
%
%   When the job resumes, this restores the workspace and returns true.
was_restored = false;
if ckpt_loops('enter', dbstack(1), {})
  evalin('caller', ckpt_loops('statement', evalin('caller', 'whos()')));
  statement = ckpt_loops('restoring');
  evalin('caller', statement);
  was_restored = ~isempty(statement);
end
if nargout
  resumed = was_restored;
end
end
