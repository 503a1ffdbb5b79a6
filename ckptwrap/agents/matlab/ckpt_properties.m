function names = ckpt_properties(object, label)
%CKPT_PROPERTIES Part of ckptwrap: those through which an object is rebuilt in Octave.
%   Octave cannot save a classdef object itself.
facts = metaclass(object);
names = {};
for each = reshape(facts.PropertyList, 1, [])
  if ~each{1}.Constant && ~each{1}.Dependent
    if ~strcmp(each{1}.SetAccess, 'public') || ~strcmp(each{1}.GetAccess, 'public')
      error('ckptwrap:blocked', ['the variable %s is a %s, whose private properties cannot be ' ...
                                 'saved. Make them public'], label, class(object));
    end
    names{end + 1} = each{1}.Name;  %#ok<AGROW>
  end
end
end
