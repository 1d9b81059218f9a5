import pytest

from moe.diagnostics.hlo import bytes_moved

MIB = 2**20
PROGRAM = """
%fused (a: f32[1]) -> f32[1] {
  %small = f32[1024,256]{1,0} parameter(0)
  %large = f32[65536,256]{1,0} parameter(1)
  %index = s32[262144,1]{1,0} parameter(2)
  ROOT %root = FUSED
}
%body (p: f32[1]) -> f32[1] {
  %x = f32[1024,256]{1,0} parameter(0)
  %y = bf16[1024,256]{1,0} parameter(1)
  ROOT %work = WORK
}
ENTRY %main (p: f32[1]) -> f32[1] {
  %p = f32[1]{0} parameter(0)
  ROOT %w = f32[1]{0} while(%p), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


@pytest.mark.parametrize(
    ("fused", "mib"),
    [
        ("bf16[1024,256]{1,0} convert(%small)", 1 + 0.5),
        ("f32[1024,256]{1,0} multiply(%small, %small)", 1 + 1),
        ("f32[1024,256]{1,0} slice(%large), slice={[0:1024], [0:256]}", 1 + 1),
        ("f32[65536,256]{1,0} dynamic-update-slice(%large, %small)", 1 + 1),
        ("f32[262144,256]{1,0} gather(%small, %index)", 1 + 1 + 256),
        ("f32[262144,256]{1,0} gather(%large, %index)", 256 + 1 + 256),
    ],
)
def test_fusions_as_worked_by_hand(fused, mib):
    hlo = PROGRAM.replace("FUSED", fused).replace("WORK", "f32[1]{0} fusion(%x), kind=kLoop, calls=%fused")
    assert bytes_moved(hlo) == 3 * mib * MIB


@pytest.mark.parametrize(
    ("work", "mib"),
    [
        ('(f32[1024,256]{1,0}, s8[4194304]{0}) custom-call(%x, %y), custom_call_target="__cublas$gemm"', 1.5 + 1),
        ('f32[4096,256]{1,0} custom-call(%x), custom_call_target="AllocateBuffer"', 0),
        ("bf16[1024,256]{1,0} ragged-all-to-all(%x, %y)", 0.5 + 0.5),
        ("f32[262144]{0} bitcast(%x)", 0),
    ],
)
def test_other_kernels_as_worked_by_hand(work, mib):
    assert bytes_moved(PROGRAM.replace("WORK", work)) == 3 * mib * MIB
