function same = ckpt_is_same_handle(one, other)
%CKPT_IS_SAME_HANDLE Part of ckptwrap: whether two variables hold one object.
%   Octave's handles have no ==, so one is changed for a moment to see whether the other follows.
same = isa(one, 'handle') && strcmp(class(one), class(other));
if ~same
  return
elseif ~exist('OCTAVE_VERSION', 'builtin')
  same = one == other;
elseif isa(one, 'containers.Map')
  same = one.Count == other.Count && is_same_map(one, other);
else
  names = ckpt_properties(one, class(one));
  if ~isempty(names)
    value = one.(names{1});
    one.(names{1}) = 'ckpt probe';
    same = isequal(other.(names{1}), 'ckpt probe');
    one.(names{1}) = value;
  end
end
end

function same = is_same_map(one, other)
[key, value] = deal(123456789, 0);
if strcmp(one.KeyType, 'char')
  key = 'ckpt probe';
end
if strcmp(one.ValueType, 'char')
  value = 'x';
end
while isKey(one, key)
  key(1) = key(1) + 1;
end
one(key) = value;
same = one.Count == other.Count;
remove(one, key);
end
