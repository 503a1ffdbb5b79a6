function ckpt_point(varargin)
%CKPT_POINT Saves the workspace, if ckptwrap has asked for that.
%   It stands last in the body of a loop. In a CKPT_RANGE loop, give it the
%   loop's variable.
if ckpt_loops('point', dbstack(1), varargin)
  evalin('caller', ckpt_loops('statement', evalin('caller', 'whos()')));
end
end
