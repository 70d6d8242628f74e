"""Follows each guide in an empty folder, at a small size.

Every `sh` and `python` block runs, unless it begins with a comment on what it "Needs". Each line
of a `text` block must have been printed by then, with any numbers.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from MaxText import toolkit
from tests.checkpoint.hugging_face_models import write_model
from tests.commands import ROOT, USERS_ENVIRON, command
from tests.docs.pages import GUIDES, blocks, commands
from tests.fine_tuning.chat_cases import write_tokenizer
from tests.support import needs_gpu_compiler

ONE_LAYER = "base_num_decoder_layers=1 base_emb_dim=32 base_mlp_dim=32 scan_layers=false"
DEMO = f"demo.yml {ONE_LAYER} max_target_length=16 dcn_fsdp_parallelism=1 steps=2"
SMALL = {
    "train": {
        "demo.yml": f"{DEMO} topology=1x4 per_device_batch_size=0.5 overlap=none "
        "learning_rate_schedule_steps=9",
        "steps=80": "steps=3",
        "steps=20": "steps=2",
        "vocab_size=49152": "vocab_size=512",
        "base.yml": "base.yml max_new_tokens=2",
    },
    "find-a-layout": {
        # So much is fixed that the search has one layout to compile.
        "topology=2x8": f"topology=1x2 {ONE_LAYER} vocab_size=256 max_target_length=128 "
        "per_device_batch_size=1 ici_fsdp_parallelism=2 remat_policy=none "
        "gather_weights_once=false attention=dot_product"
    },
    "slow-step": {"demo.yml": f"{DEMO} topology=1x2 dataset_type=synthetic"},
    "fine-tune": {"base.yml": "base.yml steps=2 max_new_tokens=2"},
    "own-model": {},
}
"""For each guide, the words of its commands that are replaced."""
MARKS = {
    "find-a-layout": [needs_gpu_compiler],
    "own-model": [
        needs_gpu_compiler,
        pytest.mark.skipif(toolkit.gpu_is_present(), reason="the example would use the GPU"),
    ],
}


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A local folder is taken before a model of that name on the hub."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("HuggingFaceTB").mkdir()
    write_tokenizer(Path("HuggingFaceTB/SmolLM2-135M"), "chatml")
    model = write_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    Path("corpus").mkdir()


def run(words, small):
    program, *arguments = (new for old in words for new in small.get(old, "").split() or [old])
    if program == "python":
        return subprocess.check_output([sys.executable, *arguments], env=USERS_ENVIRON, text=True)
    assert program == "maxtext-overlap"
    return command(*arguments).out


def without_numbers(text):
    return {" ".join(re.sub(r"\d[\d.,]*", "0", line).split()) for line in text.splitlines()} - {""}


@pytest.mark.parametrize(
    "guide", [pytest.param(each, id=each.stem, marks=MARKS.get(each.stem, ())) for each in GUIDES]
)
def test_a_guide_can_be_followed(guide, readers_folder, capsys):
    variables, printed = {}, []
    for language, text in blocks(guide):
        if text.startswith("# Needs "):
            continue
        if language == "sh":
            printed += [run(words, SMALL[guide.stem]) for words in commands(text, variables)]
        elif language == "python":
            exec(text, {})
            printed.append(capsys.readouterr().out)
        elif language == "json":
            Path("corpus/own.jsonl").write_text(text)
        elif language == "text":
            assert without_numbers(text) - without_numbers("\n".join(printed)) == set()
    assert printed
