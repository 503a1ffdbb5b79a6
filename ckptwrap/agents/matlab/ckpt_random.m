function state = ckpt_random(state)
%CKPT_RANDOM Part of ckptwrap: gets or sets the state of every random generator.
if ~exist('OCTAVE_VERSION', 'builtin')
  if nargin
    rng(state);
  else
    state = rng();
  end
  return
end
generators = {@rand, @randn, @rande, @randg, @randp};
if ~nargin
  state.twisters = cellfun(@(each) each('state'), generators, 'UniformOutput', false);
  state.seeds = cellfun(@(each) each('seed'), generators);
  % Nothing tells whether rand('seed', x) has switched the old generators on, except a draw.
  rand();
  state.is_old = all(rand('state') == state.twisters{1});
end
for index = 1:numel(generators)
  generators{index}('state', state.twisters{index});
end
if state.is_old
  for index = 1:numel(generators)
    generators{index}('seed', state.seeds(index));
  end
else
  state.seeds = [];
end
end
