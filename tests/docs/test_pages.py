"""Links lead somewhere, and every command that a page shows has real keys and options."""

import re
from itertools import takewhile

import pytest

from MaxText.cli.main import VERBS, main
from MaxText.config.load import load_config
from tests.commands import ROOT
from tests.docs.pages import GUIDES, PAGES, anchors, commands_in, links

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def resolved(page, link):
    path, _, anchor = link.partition("#")
    return (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        target, anchor = resolved(page, link)
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert [link for link in links(page) if "://" not in link and is_broken(link)] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {resolved(readme, link)[0] for link in links(readme)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_pages_that_code_and_settings_name_exist():
    folders = "MaxText", "benchmarks", "clusters", "configs", "tools", "xla_flags"
    files = (file for each in folders for file in (ROOT / each).rglob("*"))
    texts = (file.read_text(encoding="utf-8") for file in files if file.suffix in (".py", ".yml"))
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def verb_and_arguments(words):
    """None for a command that is not ours."""
    for position, word in enumerate(words):
        rest = [*takewhile(lambda each: each not in ("--", "&"), words[position + 1 :])]
        if word == "maxtext-overlap":
            return rest[0], rest[1:]
        if script := re.fullmatch(r"(?:MaxText|tools|tools/slurm)/(\w+)\.(?:py|sbatch)", word):
            assert (ROOT / word).is_file()
            return (script[1], rest) if script[1] in VERBS else None
    return None


@each_page
def test_commands_have_real_options_and_keys(page, capsys):
    for verb, arguments in filter(None, map(verb_and_arguments, commands_in(page))):
        assert verb in VERBS
        for option in (word for word in arguments if word.startswith("--")):
            with pytest.raises(SystemExit):
                main([verb, "--help"])
            assert option in capsys.readouterr().out.split()
        if verb not in ("convert", "rehearse", "report"):
            keys = [word for word in arguments if "=" in word]
            load_config([arguments[0], *keys, *["eval_interval=1"] * (verb == "eval")], {})


def test_the_readme_s_commands_are_the_guides_which_are_run():
    in_guides = [words for guide in GUIDES for words in commands_in(guide)]
    own = (words for words in commands_in(ROOT / "README.md") if words not in in_guides)
    assert {words[0] for words in own} == {"make", "pip"}


def test_the_readme_s_speeds_are_the_benchmarks():
    def speeds(page, first_column):
        """Ours, the best published and upstream's, from a table whose rows begin so."""
        rows = re.findall(rf"^\| {first_column}.*", (ROOT / page).read_text("utf-8"), re.MULTILINE)
        cells = (re.sub(r" \(\w\)", "", row).split("|")[1:-1] for row in rows)
        return {tuple(row[at:][:3]) for row in cells for at in (-6, -3)}

    headlines = speeds("README.md", "Llama")
    assert headlines and headlines <= speeds("docs/benchmarks.md", "`llama")
