"""Config files as people save them, and files that must be refused."""

import json

import pytest

import tf_optim

YAML = """\
optimizer: AdamW  # café
learning_rate: 0.001
amsgrad: true
seed: 10
groups:
  - match: 'bias$'
    weight_decay: 0.0
lr_map:
  head: 0.5
"""
TREE = {
    "optimizer": "AdamW",
    "learning_rate": 0.001,
    "amsgrad": True,
    "seed": 10,
    "groups": [{"match": "bias$", "weight_decay": 0.0}],
    "lr_map": {"head": 0.5},
}
JSON = json.dumps(TREE, indent=2)


@pytest.fixture
def load(tmp_path):
    def load(content, name="mine.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tf_optim.load_config(path)

    return load


def settings(optimizer):
    return optimizer.get_config() | {"name": None}


@pytest.fixture(scope="module")
def expected():
    return settings(tf_optim.AdamW(**{k: v for k, v in TREE.items() if k != "optimizer"}))


EDITS = [
    ("", ""),
    ("\n", "\r\n"),
    ("\n", "\r"),
    ("\n", " \t\n\n"),
    ("  ", "\t"),
    (": ", ":\t"),
    (" ", "\N{NO-BREAK SPACE}"),
    ("0.001", "1e-3"),
    ("0.001", "1E-03"),
    ("0.001", '"1e-3"'),
    ("0.001", '" .001 "'),
    ("0.001", '"1e\N{MINUS SIGN}3"'),
    ("0.5", '"0.5"'),
    ("10", "1e1"),
    ("10", '"010"'),
    ("10", '"1_0"'),
    ("true", '"True"'),
    ("true", '"yes"'),
    ("AdamW", "ADAMW"),
    ("AdamW", "adam_w"),
]


@pytest.mark.parametrize(("text", "name"), [(YAML, "a.yml"), (JSON, "a.JSON"), (JSON, "a")])
def test_spellings_and_encodings_change_nothing(load, expected, text, name):
    for old, new in EDITS:
        assert settings(load(text.replace(old, new), name)) == expected, (old, new)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        assert settings(load(text.encode(encoding), name)) == expected, encoding


def test_document_marks_and_harmless_tags(load, expected):
    text = "%YAML 1.1\n---\n" + YAML.replace("0.001", "!!float 1e-3") + "...\n---\n"
    assert settings(load(text)) == expected


@pytest.mark.parametrize("word", ["no", "On", "010", "1e3", "1.10", "1:30", "2024-01-01", "0x1F"])
def test_patterns_and_names_stay_text(load, word):
    optimizer = load(
        f"optimizer: adam\nname: {word}\nexclude_from_weight_decay: [{word}]\n"
        f"lr_map:\n  {word}: 2\n  name: '3'\ngroups:\n- match: {word}\n  name: {word}\n"
        f"layerwise_decay:\n  rate: 1\n  matches:\n  - {word}\n"
    )
    config = optimizer.get_config()
    assert config["name"] == word
    assert config["exclude_from_weight_decay"] == [word]
    assert config["lr_map"] == {word: 2, "name": 3}
    assert config["groups"] == [{"match": [word], "name": word}, {"match": [word], "lr_scale": 1}]


def test_json_numbers_keep_their_spelling_as_patterns(load):
    optimizer = load('{"optimizer": "adam", "groups": [{"match": 1.10}]}', "a.json")
    assert optimizer.groups[0].match == "1.10"


def test_accents_are_composed(load):
    optimizer = load("optimizer: adam\nlr_map: {te\u0302te: 2}  # \U0001f600")
    assert optimizer.lr_map == {"t\u00eate": 2}


def test_anchors_and_merges(load):
    optimizer = load(
        "optimizer: adam\ngroups:\n"
        "- &slow {match: a, lr_scale: &k 0.5, lazy: true}\n"
        "- {match: b, <<: *slow, lazy: false, beta_1: *k}\n"
    )
    assert optimizer.get_config()["groups"] == [
        {"match": ["a"], "lr_scale": 0.5, "lazy": True},
        {"match": ["b"], "lr_scale": 0.5, "lazy": False, "beta_1": 0.5},
    ]


def test_an_anchor_may_be_used_again(load):
    optimizer = load("optimizer: adam\nlr_map: {a: &k 2, b: *k, c: &k 3, d: *k}")
    assert optimizer.lr_map == {"a": 2, "b": 2, "c": 3, "d": 3}


def alias_bomb(first, template):
    rows = (f"a{k + 1}: &a{k + 1} " + template % ", ".join([f"*a{k}"] * 9) for k in range(12))
    return "\n".join([f"a0: &a0 {first}", *rows])


REFUSED = {
    "empty.yaml": ("", "empty"),
    "empty.json": ("\ufeff \r\n", "empty"),
    "comments.yaml": ("# nothing\n---\n", "empty"),
    "list.yaml": ("- adam", "Expected `key: value`"),
    "misspelt.yaml": ("optimiser: adam", "`optimizer` is missing. Is `optimiser`"),
    "repeat.yaml": (YAML + "'seed': 3", "line 10: The key `seed` is repeated from line 4"),
    "repeat_in_map.yaml": (YAML + "  head: 3", "`head` is repeated"),
    "repeat.json": ('{"groups": [{"match": "a", "match": "b"}]}', "`match` is repeated"),
    "two.yaml": (YAML + "---\n" + YAML, "line 10: A second document"),
    "cut.json": (JSON[:40], "line 3.*not valid JSON"),
    "nan.json": (JSON.replace("0.001", "NaN"), "`learning_rate` must be finite"),
    "long_number.json": (JSON.replace("0.001", "9" * 5000), "`learning_rate` must be finite"),
    "indent.yaml": (YAML.replace("seed", " seed"), "line 4: .*not valid YAML"),
    "tabs.yaml": ("lr_map:\n  a:\n\tb: 1\n", "width of a tab"),
    "fence.yaml": (f"```yaml\n{YAML}```", "line 1: '```yaml' is not valid YAML"),
    "clock.yaml": (YAML.replace("10", "1:30"), "seed='1:30'"),
    "escape.yaml": (YAML.replace("'bias$'", r'"\d+"'), "single quotes"),
    "backspace.json": (JSON.replace("bias$", r"\bbias"), "`match`.*backslash twice"),
    "curly.yaml": (YAML.replace("'bias$'", "\u201cbias$\u201d"), "`match`.*typographic"),
    "latin.yaml": (YAML.replace("head", "tête").encode("cp1252"), "`lr_map`.*not UTF-8"),
    "binary.yaml": (bytes(range(1, 256)), "not valid YAML"),
    "key.yaml": (YAML + "  [0-3]: 2", "line 10: A key must be text"),
    "merge.yaml": (YAML + "<<: 3", "merges a mapping"),
    "large.yaml": (YAML + "#" * 1_000_000, "at most 1 MB"),
    "deep.yaml": ("a: " + "[" * 400_000, "nested more than|nesting depth"),
    "less_deep.yaml": ("a: " + "[" * 30 + "]" * 30, "nested more than"),
    "deep.json": ("[" * 400_000, "nested more than"),
    "less_deep.json": ("[" * 100 + "]" * 100, "nested more than"),
    "cycle.yaml": ("groups: &a [*a]", r"alias `\*a`"),
    "aliases.yaml": (alias_bomb("[x]", "[%s]"), "too large"),
    "long_aliases.yaml": (alias_bomb("x" * 5000, "[%s]"), "too large"),
    "merges.yaml": (alias_bomb("{x: 1}", "{<<: {y: [%s]}}"), "too large"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_cause(load, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}: .*({message})"):
        load(content, name)


def test_a_config_runs_no_code(load, tmp_path):
    target = tmp_path / "made"
    with pytest.raises(ValueError, match=r"python/object/apply:os\.mkdir` is refused"):
        load(f"optimizer: adam\nseed: !!python/object/apply:os.mkdir ['{target}']")
    assert not target.exists()


def test_other_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        tf_optim.load_config(tmp_path / "absent.yaml")
    with pytest.raises(ValueError, match="a path or a dict"):
        tf_optim.load_config(0)
    cycle = {"optimizer": "adam"}
    cycle["groups"] = [cycle]
    with pytest.raises(ValueError, match="nested more than"):
        tf_optim.load_config(cycle)
