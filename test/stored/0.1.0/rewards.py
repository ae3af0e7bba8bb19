def vowels(completions, **_):
    return [sum(c in "aeiouAEIOU" for c in x) for x in completions]
