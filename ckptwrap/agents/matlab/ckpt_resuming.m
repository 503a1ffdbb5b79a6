function resuming = ckpt_resuming()
%CKPT_RESUMING True while a resumed job is on its way back to its loop.
%   if ~ckpt_resuming()
%     mesh = slow_setup();
%   end
resuming = ckpt_loops('resuming');
end
