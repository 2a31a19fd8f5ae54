import re
from pathlib import Path

import pytest

from padless.config.options import DataOptions
from padless.data.preparing.contents import Contents
from padless.errors import RecordError
from padless.files.inputs import expand
from padless.tasks.token_classification.encoder import SentenceShapes

SENTENCES = [(["#", "#tag", '"', "Rome"], ["O", "O", "O", "B-LOC"]), (["#1", "1"], ["B-X", "I-X"])]
TABBED = '#\tO\n#tag\tO\n"\tO\nRome\tB-LOC\n\n#1\tB-X\n1\tI-X\n'


def universal(words, tags):
    rows = [
        f"{n}\t{word}\t_\t{tag}\t{tag.lower()}\t_\t0\troot\t_\t_\n"
        for n, (word, tag) in enumerate(zip(words, tags, strict=True), 1)
    ]
    return "# text = a b\n1-2\tab" + "\t_" * 8 + "\n" + "".join(rows) + "\n"


def read(name, text, **options):
    Path(name).write_bytes(text.encode())
    options = DataOptions(**options)
    contents = Contents(SentenceShapes(options, needs_tags=True), options)
    sentences = [contents(record)[0] for record in contents.reader().records(expand([name])[0])]
    return [(sentence.words, sentence.tags) for sentence in sentences]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", TABBED),
        ("a.conll", "\ufeff\n" + TABBED.replace("\n\n", "\n\t\n\n").replace("\n", "\t\r\n")),
        ("a.tsv", "word\ttag\n" + TABBED.rstrip()),
        ("a.tsv", "Tag\tWord\n" + re.sub("(.+)\t(.+)", r"\2\t\1", TABBED)),
        ("a.tsv", "token\tner\tpos\n" + re.sub("(.+)", r"\1\tNN", TABBED)),
        ("a.tsv", 'sentence_id\twords\tlabels\n0\t#\tO\n0\t#tag\tO\n0\t"\tO\n\tRome\tB-LOC\n1\t#1\tB-X\n1\t1\tI-X'),
        ("a.txt", "# sent_id = 1\n# written by hand\n" + TABBED),
        ("eng.train", "-DOCSTART- -X- O\n\n" + TABBED.replace("\t", "  NN ")),
        ("a.conllu", "".join(universal(*sentence) for sentence in SENTENCES)),
        ("a.tsv", 'tokens\ttags\n# #tag " Rome\tO O O B-LOC\n#1 1\tB-X I-X\n'),
        ("a.csv", "tokens,ner_tags\n\"['#' '#tag' '\"\"' 'Rome']\",\"['O', 'O', 'O', 'B-LOC']\"\n#1 1,B-X I-X\n"),
    ],
)
def test_each_layout_gives_the_same_sentences(name, text):
    assert read(name, text) == SENTENCES


def test_label_field_names_a_column():
    assert read("a.txt", "Rome NNP B-LOC\n", label_field="2") == [(["Rome"], ["NNP"])]
    assert read("a.txt", "word pos ner\nRome NNP B-LOC\n", label_field="POS") == [(["Rome"], ["NNP"])]
    assert read("a.conllu", universal(["a", "b"], ["X", "Y"]), label_field="xpos") == [(["a", "b"], ["x", "y"])]


def test_a_word_may_be_any_but_asciis_white_space():
    assert read("a.txt", "\xa0 O\n10\xa0000 B-N\n") == [(["\xa0", "10\xa0000"], ["O", "B-N"])]


@pytest.mark.parametrize("line", ["#tag", "Rome\tB-LOC\tO"])
def test_a_line_with_too_few_or_too_many_tags_is_refused(line):
    with pytest.raises(RecordError, match="most lines have 2 columns"):
        read("a.conll", f"{TABBED}\n{line}\nred\tO\n")
