import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.ops.lookup import lookup


# 20 tokens: the first table is summed into directly, and the second by way of its used rows.
@pytest.mark.parametrize("vocabulary", [8, 64])
def test_it_is_a_product_with_one_hot_rows(vocabulary):
    random = np.random.default_rng(0)
    table, gradient = random.normal(size=(vocabulary, 4)), random.normal(size=(20, 4))
    ids = random.choice([-vocabulary, -1, 0, 3, vocabulary - 1, vocabulary], size=20)
    one_hot = ids[:, None] == np.arange(vocabulary)

    rows, backward = jax.vjp(lambda t: lookup(t, jnp.split(ids, [12])), jnp.asarray(table))

    np.testing.assert_allclose(jnp.concatenate(rows), one_hot @ table, atol=1e-6)
    np.testing.assert_allclose(
        *backward(jnp.split(gradient, [12])), one_hot.T @ gradient, atol=1e-6
    )


@pytest.mark.parametrize("vocabulary", [8, 4096])
def test_a_frequent_token_is_summed_beyond_the_precision_of_bfloat16(vocabulary):
    slices = [jnp.full(512, 3)] * 2
    rows, backward = jax.vjp(lambda t: lookup(t, slices), jnp.ones((vocabulary, 1), "bfloat16"))
    [gradient] = backward(rows)
    assert gradient[3] == 1024
