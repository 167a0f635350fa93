from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import SetupError
from engine.parallel.plan import plan_shards


def with_heads(spec, heads, kv_heads, **text):
    return replace(spec, text=replace(spec.text, num_heads=heads, num_kv_heads=kv_heads, **text))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "expected"),
    [(12, 2, [3, 3, 6]), (12, 2, [2, 2, 1, 1, 2, 2, 1, 1]), (28, 4, [4, 3] * 4), (28, 4, [14, 7, 7])],
)
def test_heads_split_along_kv_groups(spec, heads, kv_heads, expected):
    assert [len(shard.heads) for shard in plan_shards(with_heads(spec, heads, kv_heads), len(expected))] == expected


@given(kv_heads=st.integers(1, 8), group=st.integers(1, 8), mlp=st.integers(1, 30000), data=st.data())
def test_everything_has_exactly_one_owner(spec, kv_heads, group, mlp, data):
    spec = with_heads(spec, kv_heads * group, kv_heads, mlp_size=mlp)
    plan = plan_shards(spec, data.draw(st.integers(1, kv_heads * group)))
    sizes = {
        "heads": kv_heads * group,
        "mlp": mlp,
        "vocab": spec.text.vocab_size,
        "vision_heads": spec.vision.num_heads,
        "vision_mlp": spec.vision.mlp_size,
        "merger": spec.vision.merged_size,
    }
    for field, size in sizes.items():
        assert [i for shard in plan for i in getattr(shard, field)] == list(range(size))
    for shard in plan:
        assert shard.heads
        assert shard.vocab
        assert not shard.mlp or shard.mlp.start % 128 == 0
        # The kernels pair a rank's query heads with its KV heads in equal, consecutive groups.
        per_kv_head = len(shard.heads) // len(shard.kv_heads)
        assert [head // group for head in shard.heads] == [kv for kv in shard.kv_heads for _ in range(per_kv_head)]


def test_more_shards_than_heads(spec):
    with pytest.raises(SetupError, match=r"13.*12 query heads"):
        plan_shards(spec, 13)
