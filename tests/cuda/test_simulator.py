"""The simulator's own checks, on small kernels in plain PTX."""

import numpy as np
import pytest

from tests.cuda.simulator import PtxError, launch

THREADS = 64
TEMPLATE = """
.extern .shared .align 16 .b8 shared[];
.visible .entry kernel(.param .u64 .ptr in, .param .u64 .ptr out)
{{
    .reg .pred %p<4>;
    .reg .b32 %r<8>, %thread, %mine, %mirrored;
    .reg .b64 %rd<4>, %in, %out;
    mov.u32 %thread, %tid.x;
    shl.b32 %mine, %thread, 2;
    sub.s32 %mirrored, 252, %mine;
    cvt.u64.u32 %rd0, %mine;
    ld.param.b64 %in, [in];
    ld.param.b64 %out, [out];
    add.s64 %in, %in, %rd0;
    add.s64 %out, %out, %rd0;
    ld.global.b32 %r0, [%in];
    {body}
    st.global.b32 [%out], %r0;
    ret;
}}
"""
COUNTING = np.arange(THREADS, dtype=np.uint32)
WRITE, BARRIER = "st.shared.b32 [%mine], %r0;", "bar.sync 0;"
READ = "ld.shared.b32 %r0, [%mirrored];"
COPY, COMMIT = "cp.async.ca.shared.global [%mine], [%in], 4;", "cp.async.commit_group;"
WAIT = "cp.async.wait_group 0;"


def run(*body, values=COUNTING, shared_bytes=8192):
    result = np.zeros(THREADS, np.uint32)
    buffers = [np.resize(values, THREADS).view(np.uint8), result.view(np.uint8)]
    ptx = TEMPLATE.format(body="\n".join(body))
    return result, launch(ptx, "kernel", buffers, (1, 1, 1), (THREADS, 1, 1), shared_bytes)


@pytest.mark.parametrize("body", [(WRITE, BARRIER, READ), (COPY, COMMIT, WAIT, BARRIER, READ)])
def test_a_sound_exchange_through_shared_memory_passes(body):
    result, record = run(*body)
    np.testing.assert_array_equal(result, COUNTING[::-1])
    assert record.bank_conflicts == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((WRITE, READ), "read with no barrier"),
        ((WRITE, BARRIER, READ, WRITE), "written with no barrier"),
        ((WRITE, BARRIER, READ, "ld.shared.b32 %r0, [%mine];", WRITE), "written with no barrier"),
        ((WRITE, "st.shared.b32 [%mirrored], %r0;"), "two threads write"),
        (("st.shared.b32 [shared], %r0;",), "two threads write"),
        ((COPY, COMMIT, BARRIER, READ), "before a wait"),
        ((COPY, WAIT, BARRIER, READ), "before a wait"),
        ((COPY, COMMIT, "cp.async.wait_group 1;", BARRIER, READ), "before a wait"),
        ((COPY, COMMIT, BARRIER, WAIT, READ), "read with no barrier"),
        (("ld.global.b32 %r0, [%in+4];",), "global access out of bounds"),
        (("st.global.b32 [%out+-4], %r0;",), "global access out of bounds"),
        (("ld.shared.b32 %r0, [%mine+8000];",), "shared access out of bounds"),
        (("ld.shared.v2.b32 {%r0, %r1}, [%mine];",), "misaligned shared"),
        (("ld.global.b16 %r0, [%in+1];",), "misaligned global"),
        (("vabsdiff4.u32.u32.u32 %r0, %r0, %r0, %r0;",), "unknown instruction"),
        (("add.cc.u32 %r0, %r0, 1;",), "unknown instruction"),
        (("mov.u32 %r0, %clock;",), "unknown operand"),
        (
            ("setp.lt.u32 %p0, %thread, 32;", "@%p0 bra $skip;", BARRIER, "$skip:", BARRIER),
            "deadlock",
        ),
    ],
)
def test_a_broken_rule_is_reported(body, message):
    with pytest.raises(PtxError, match=message):
        run(*body)


def test_blocks_that_share_an_updated_buffer_race():
    buffer, ptx = COUNTING.copy().view(np.uint8), TEMPLATE.format(body="")
    launch(ptx, "kernel", [buffer, buffer], (1, 1, 1), (THREADS, 1, 1))
    with pytest.raises(PtxError, match="another writes"):
        launch(ptx, "kernel", [buffer, buffer], (2, 1, 1), (THREADS, 1, 1))


def test_too_much_shared_memory_is_refused():
    with pytest.raises(PtxError, match="99 KiB"):
        run(shared_bytes=99 * 1024 + 1)


@pytest.mark.parametrize(
    ("stride", "load", "extra_passes_a_warp"),
    [
        (0, "b32 %r1", 0),
        (4, "b32 %r1", 0),
        (8, "b32 %r1", 1),
        (128, "b32 %r1", 31),
        (16, "v4.b32 {%r1, %r2, %r3, %r4}", 0),
        (32, "v4.b32 {%r1, %r2, %r3, %r4}", 4),
    ],
)
def test_bank_conflicts_are_counted(stride, load, extra_passes_a_warp):
    _, record = run(f"mul.lo.u32 %r7, %thread, {stride};", f"ld.shared.{load}, [%r7];")
    assert record.bank_conflicts == 2 * extra_passes_a_warp


def test_only_active_threads_count_as_reading():
    _, record = run("setp.lt.u32 %p0, %thread, 5;", "@%p0 ld.global.u8 %r0, [%in];")
    assert record.bytes_read == [{4: 4 * THREADS, 1: 5}, {}]


def test_threads_loop_apart_and_meet_at_a_shuffle():
    result, _ = run(
        "mov.b32 %r1, 0;",
        "$again: add.s32 %r1, %r1, %r0; add.s32 %r0, %r0, -1;",
        "setp.gt.s32 %p0, %r0, 0; @%p0 bra $again;",
        "shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1;",
    )
    np.testing.assert_array_equal(result, (COUNTING * (COUNTING + 1) // 2)[COUNTING ^ 1])


@pytest.mark.parametrize(
    ("instruction", "value", "expected"),
    [
        ("prmt.b32 %r0, %r0, 0x77665544, 0x4B21;", 0x80221100, 0x44FF2211),
        ("lop3.b32 %r0, %r0, 0xCC, 0xAA, 0x6A;", 0xF0, 0x6A),
        ("shr.s32 %r0, %r0, 40;", 0x80000000, 0xFFFFFFFF),
        ("shl.b32 %r0, %r0, 32;", 1, 0),
        ("bfe.s32 %r0, %r0, 4, 4;", 0x1E5, 0xFFFFFFFE),
        ("div.s32 %r0, %r0, 2;", 0xFFFFFFF9, 0xFFFFFFFD),
        ("cvt.rzi.s32.f32 %r0, %r0;", 0x7F800000, 0x7FFFFFFF),
        # Two ties, one down and one up; the first source is the high half.
        ("cvt.rn.bf16x2.f32 %r0, %r0, 0f3F818000;", 0x3F808000, 0x3F803F82),
        # A subnormal is kept: 2^-127 * 2^126 = 0.5.
        ("fma.rn.bf16x2 %r0, %r0, 0x7E807E80, 0x80008000;", 0x80000040, 0x80003F00),
        # (1 + 2^-12)^2 is a tie, which 2^-100 breaks only if there is one rounding.
        ("fma.rn.f32 %r0, %r0, %r0, 0f0D800000;", 0x3F800800, 0x3F801001),
    ],
)
def test_instructions_at_their_corners(instruction, value, expected):
    result, _ = run(instruction, values=np.uint32([value]))
    assert hex(result[0]) == hex(expected)
