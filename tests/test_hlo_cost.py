"""Tests of the cost model behind the offline estimates, against counts by hand."""

import pytest

from experiments.benchmarks.hlo_cost import estimate_cost

MODULE = """
%product (a: f32[1000,100], b: f32[100,50]) -> f16[10,50] {
  %a = f32[1000,100]{1,0} parameter(0)
  %b = f32[100,50]{1,0} parameter(1)
  %tile = f32[10,100]{1,0} slice(%a), slice={[0:10], [0:100]}
  %dot = f32[10,50]{1,0} dot(%tile, %b), lhs_contracting_dims={1}, ALGORITHM
  ROOT %half = f16[10,50]{1,0} convert(%dot)
}

%store (all: f16[70,50], part: f16[10,50]) -> f16[70,50] {
  %all = f16[70,50]{1,0} parameter(0)
  %part = f16[10,50]{1,0} parameter(1)
  %zero = s32[] constant(0)
  ROOT %update = f16[70,50]{1,0} dynamic-update-slice(%all, %part, %zero, %zero)
}

%body (state: (f32[1000,100], f32[100,50], f16[70,50])) -> f16[70,50] {
  %state = (f32[1000,100]{1,0}, f32[100,50]{1,0}, /*index=2*/f16[70,50]{1,0}) parameter(0)
  %x = f32[1000,100]{1,0} get-tuple-element(%state), index=0
  %w = f32[100,50]{1,0} get-tuple-element(%state), index=1
  %out = f16[70,50]{1,0} get-tuple-element(%state), index=2
  %first = f16[10,50]{1,0} fusion(%x, %w), kind=kCustom, calls=%product
  ROOT %second = f16[70,50]{1,0} fusion(%out, %first), kind=kLoop, calls=%store
}

ENTRY %main (input: f32[4]) -> f32[4] {
  %input = f32[4]{0} parameter(0)
  %loop = f32[4]{0} while(%input), condition=%test, body=%body, backend_config={TRIP_COUNT}
  ROOT %copy = f32[4]{0} copy(%loop)
}
"""


@pytest.mark.parametrize(
    ("attribute", "precision", "fraction"),
    [
        ("algorithm=dot_bf16_bf16_f32_x3", "bf16_bf16_f32_x3", 1),
        ("operand_precision={highest,highest}", "f32", 0),
        ("", "tf32", 1),
    ],
)
def test_loops_slices_and_updates_are_counted(attribute, precision, fraction):
    text = MODULE.replace("ALGORITHM", attribute)
    cost = estimate_cost(text.replace("TRIP_COUNT", '"known_trip_count":{"n":"7"}'))
    assert cost == estimate_cost(text, default_trip_count=7)
    product_bytes, store_bytes = 4 * 10 * 100 + 4 * 100 * 50 + 2 * 10 * 50, 2 * (2 * 10 * 50)
    assert cost["kernel_launches"] == 7 * 2 + 1
    assert cost["bytes_moved"] == 7 * (product_bytes + store_bytes) + 2 * 16
    assert cost["flops_by_precision"] == {precision: 7 * 2 * 10 * 100 * 50}
    assert cost["tensor_core_fraction"] == fraction
    assert cost["estimated_seconds"] == pytest.approx(15 * 3e-6, rel=0.01)
