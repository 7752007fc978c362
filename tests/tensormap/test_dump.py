import json
import random
from pathlib import Path

import pytest

from cutekit.tensormap import Im2colMap, TensorMap, TmaError, diagnose

DATA = Path(__file__).parents[1] / "data"
DUMP = (DATA / "tma_dump.txt").read_text()
LEGAL = DUMP.replace("2002", "2016")
DESCRIPTOR = TensorMap("float16", (1001, 512, 2), (2002, 1025024), (64, 128, 1), swizzle_bytes=128)


def prefixed(prefix, dump=DUMP):
    return [prefix.format(n=n) + line for n, line in enumerate(dump.splitlines(keepends=True))]


def rules(text):
    return [[violation.rule for violation in diagnosis.violations] for diagnosis in diagnose(text)]


@pytest.mark.parametrize(
    "text",
    [
        DUMP,
        DUMP.replace("\n", "\r\n"),
        DUMP.replace("\n", " "),
        DUMP.replace(",", ", ").replace("(", "[").replace(")", "]"),
        DUMP.replace("  ", "\u00a0\t"),
        json.dumps({"stderr": DUMP}),
        f"INFO head dim 128, format 2\n```\n{DUMP}```\nAssertion `false' failed.\ndim 7",
        DUMP.split("\n", 1)[1],
        "".join(prefixed("[rank3]: ")),
        "".join(prefixed("> ")),
        "".join(prefixed("{n}: ")),
        "".join(prefixed("{n} | ")),
        "".join(prefixed("2025-04-10T12:49:{n:02}.123Z stderr F ")),
        "".join(prefixed("\x1b[1;36m(VllmWorker rank=1 pid=4242)\x1b[0;0m ERROR 04-10 12:49:51 [core.py:{n}] ")),
    ],
)
def test_reads_a_dump_however_it_was_pasted(text):
    (diagnosis,) = diagnose(text)
    assert (diagnosis.descriptor, diagnosis.address, diagnosis.error_code) == (DESCRIPTOR, 0x7F3A5C000000, 1)
    assert [(v.rule, v.value) for v in diagnosis.violations] == [("stride-alignment", 2002)]


def test_agrees_with_the_driver_through_dumps():
    codes = {
        "uint8": (0, 1),
        "int32": (3, 4),
        "float16": (6, 2),
        "float32": (7, 4),
        "float64": (8, 8),
        "bfloat16": (9, 2),
    }
    for line in (DATA / "driver_verdicts.jsonl").read_text().splitlines():
        case = json.loads(line)
        d = case["descriptor"]
        code, size = codes[d["dtype"]]
        lists = {"globalDim": d["global_dim"], "globalStrides": [size, *d["global_strides"]], "boxDim": d["box_dim"]}
        lists["elementStrides"] = d["element_strides"]
        text = f"format {code}\ndim {len(d['box_dim'])}\ngmem_address {2**40 + case['address']:#x}\n"
        text += "".join(f"{name} {tuple((values + [1] * 5)[:5])}\n" for name, values in lists.items())
        text += f"interleave 0\nswizzle {[0, 32, 64, 128].index(d['swizzle_bytes'])}\nl2Promotion 2\n"
        assert (rules(text + f"oobFill {int(d['oob_fill'] == 'nan')}") == [[]]) == case["accepted"], case


@pytest.mark.parametrize("prefixes", [("[rank0]: ", "[rank1]: "), ("0: ", "1: "), ("[1,0]<stderr>:", "[1,1]<stderr>:")])
def test_processes_that_alternate_line_by_line_are_told_apart(prefixes):
    lines = zip(prefixed(prefixes[0]), prefixed(prefixes[1], LEGAL), strict=True)
    assert rules("".join(line for pair in lines for line in pair)) == [["stride-alignment"], []]


def test_processes_that_cannot_be_told_apart_are_not_mixed_up():
    lines = zip(prefixed(""), prefixed("", LEGAL), strict=True)
    with pytest.raises(TmaError, match="several processes"):
        diagnose("".join(line for pair in lines for line in pair))


def test_a_dump_inside_another_is_not_finished_with_its_lines():
    first, second = prefixed(""), prefixed("", LEGAL)
    with pytest.raises(TmaError, match="middle of another"):
        diagnose("".join(first[:4] + second[:4] + first[4:] + second[4:]))


def test_repeats_are_counted():
    assert [diagnosis.times for diagnosis in diagnose(DUMP + LEGAL + DUMP)] == [2, 1]


def test_a_legal_descriptor_points_to_an_earlier_error():
    (diagnosis,) = diagnose(LEGAL.replace("descriptor 1", "descriptor 700"))
    assert "is legal" in str(diagnosis) and "came from earlier" in str(diagnosis)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in str(diagnosis)
    assert "Blackwell" in str(diagnose(LEGAL.replace("swizzle        3", "swizzle        4"))[0])


def test_faults_outside_the_descriptor():
    assert rules(LEGAL.replace("(2,2016", "(2048,2016")) == [["inner-stride"]]
    assert "address is null" in str(diagnose(LEGAL.replace("0x7f3a5c000000", "0"))[0])
    assert rules(LEGAL.replace("0x7f3a5c000000", "0x7f3a5c000002")) == [["address-alignment"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no descriptor dump"),
        ("INFO head dim 128, shape=[4, 5], Shape: 1 2", "no descriptor dump"),
        (DUMP[: DUMP.index("boxDim")], "no readable boxDim"),
        (DUMP.replace("format         6", "format         91"), "format 91"),
        (DUMP.replace("(1001,512,2,1,1)", "(1001,,512(2,1,1)"), "several processes"),
        (DUMP.replace("(1001,512,2,1,1)", "(1001,51"), "no readable globalDim"),
        (DUMP.replace("(64,128,1,1,1)", "(64,128)"), "too short"),
        ("x" * (2**24 + 1), "limit"),
    ],
    ids=range(8),
)
def test_refuses_what_it_cannot_read(text, message):
    with pytest.raises(TmaError, match=message) as refusal:
        diagnose(text)
    assert ("processes" in str(refusal.value)) == ("processes" in message)


PASTED = {case["kind"]: case["text"] for case in map(json.loads, (DATA / "pasted.jsonl").read_text().splitlines())}
TILELANG = PASTED["dump-code-before-fields"]
# Its newer versions name each number, and print the strides twice.
NEWER_TILELANG = (
    TILELANG.replace("801", "CUDA_ERROR_NOT_SUPPORTED (801): operation not supported")
    .replace("format         9", "format         9 (CU_TENSOR_MAP_DATA_TYPE_BFLOAT16)")
    .replace("0x7f0000000000", "0x7f0000000000 (mod16=0, mod32=0)")
    .replace("globalStrides  [2, 512]", "globalStridesRaw [2, 512]\ncudaGlobalStrides [512]")
)
CORNER = (-1, -1)
DIALECTS = [
    (TILELANG, TensorMap("bfloat16", (256, 40), (512,), (32, 8), swizzle_bytes=64), 801),
    (NEWER_TILELANG, TensorMap("bfloat16", (256, 40), (512,), (32, 8), swizzle_bytes=64), 801),
    (
        PASTED["dump-trtllm-format"],
        TensorMap("float16", (128, 32, 1, 900), (256, 2, 16384), (64, 32, 1, 1), swizzle_bytes=128),
        1,
    ),
    (PASTED["dump-triton-format"], TensorMap("float16", (100, 48), (200,), (64, 16), swizzle_bytes=128), 1),
    (
        PASTED["dump-im2col"],
        Im2colMap("bfloat16", (96, 12, 12, 2), (192, 2304, 27648), CORNER, CORNER, 96, 32, swizzle_bytes=128),
        1,
    ),
]


@pytest.mark.parametrize(("dump", "descriptor", "code"), DIALECTS, ids=range(len(DIALECTS)))
def test_each_library_is_read_however_it_was_pasted(dump, descriptor, code):
    prefixes = ("", "> ", "{n}: ", "E   ", "(VllmWorker rank=1 pid=42) ERROR 04-10 12:49:51 [core.py:{n}] ")
    texts = ["".join(prefixed(prefix, dump)) for prefix in prefixes]
    texts += [dump.replace("\n", " "), json.dumps(dump), f"shape=[7]\ndim 5\n{dump}Shape: 3 4\nstrides=[1]\n", 2 * dump]
    for text in texts:
        assert [(found.descriptor, found.error_code) for found in diagnose(text)] == [(descriptor, code)], text


def test_each_code_stays_with_its_own_dump():
    other = TILELANG.replace("801", "700").replace("[256, 40]", "[128, 40]")
    assert [found.error_code for found in diagnose(TILELANG + other + DUMP + TILELANG)] == [801, 700, 1]
    assert "no TMA" in str(diagnose(TILELANG)[0]) and "earlier" not in str(diagnose(TILELANG)[0])
    last_line = DUMP.splitlines(keepends=True)[-1]
    assert [(found.error_code, found.times) for found in diagnose(last_line + 2 * DUMP)] == [(1, 2)]
    assert [found.error_code for found in diagnose(DUMP + last_line.replace(" 1", " 719"))] == [1, 719]


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("Error: Failed to initialize the TMA descriptor 700", 700, "ILLEGAL_ADDRESS"),
        ("Failed to initialize the TMA descriptor 1.", 1, "multiple of 16"),
        ("Error: Failed to initialize the TMA descriptor. invalid device context", 201, "no live CUDA context"),
        ("Failed to initialize the TMA descriptor due to operation not supported", 801, "no TMA"),
        ("Failed to initialize the TMA descriptor A_desc with error code: 716", 716, "MISALIGNED"),
        ("RuntimeError: Failed to initialize the TMA descriptor A_desc", None, "neither"),
        ("Triton Error [CUDA]: Failed to create tensor map descriptor: invalid argument", 1, "INVALID_VALUE"),
        ("cuTensorMapEncodeTiled failed: CUDA_ERROR_INVALID_ADDRESS_SPACE", 717, "address space"),
        ("Failed to initialize the TMA descriptor 12345", 12345, "cuda.h"),
        ("801\n", 801, "NOT_SUPPORTED"),
        ("CUDA_ERROR_NOT_SUPPORTED", 801, "no TMA"),
    ],
)
def test_a_code_alone_is_explained(text, code, words):
    (found,) = diagnose(text)
    assert (found.descriptor, found.error_code) == (None, code) and words in str(found)


def test_processes_are_blamed_when_they_overwrote_each_other_and_only_then():
    lines, garbled = prefixed(""), PASTED["dump-garbled-advice"]
    for count in range(1, len(lines)):
        cut = "".join(lines[:count])
        for text in (cut + DUMP, DUMP + cut, "".join(lines[count:]) + DUMP):
            found = diagnose(text)
            assert DESCRIPTOR in [each.descriptor for each in found] and "processes" not in "".join(map(str, found))
    (found,) = diagnose(DUMP + garbled)
    assert found.descriptor == DESCRIPTOR and "processes wrote over each other" in str(found)


def test_processes_that_print_at_once_never_give_a_descriptor_of_neither():
    other = LEGAL.replace("(64,128", "(32,16").replace("(1001,512", "(777,40")
    real = {diagnose(text)[0].descriptor for text in (DUMP, other)}
    rng, blamed = random.Random(0), 0
    for _ in range(300):
        writers = [prefixed("", text) for text in (DUMP, other)]
        order = rng.sample([0, 1] * len(writers[0]), 2 * len(writers[0]))
        try:
            found = diagnose("".join(writers[k].pop(0) for k in order))
        except TmaError as error:
            blamed += "processes" in str(error)
        else:
            assert {each.descriptor for each in found} <= real
    assert blamed > 290


def test_fuzz_gives_diagnoses_or_a_refusal():
    rng, texts, judged = random.Random(0), [DUMP, *(dump for dump, _, _ in DIALECTS)], 0
    for _ in range(2000):
        text = list(rng.choice(texts) + rng.choice(["", *texts]))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text))
            text[at : at + rng.choice([0, 1, 1, 9])] = rng.choice(["", "9" * 30, *"()[],:= \n019x-\0٣²"])
        try:
            judged += all(map(str, diagnose("".join(text))))
        except TmaError as error:
            assert error.rule == "dump"
    assert 500 < judged < 2000
