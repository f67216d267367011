"""fixed16 in NumPy, written from docs/arithmetic.md and sharing no code with the kernels."""

import numpy as np

f32 = np.float32


def fma(a, b, c):
    """The product is exact in float64. The sum is rounded to odd there, so that it is rounded only once."""
    product, c = np.broadcast_arrays(np.float64(a) * np.float64(b), np.float64(c))
    total = product + c
    back = total - product
    error = (product - (total - back)) + (c - back)
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def quantize(x):
    """Along the last axis: the codes, and the scale."""
    x = np.ascontiguousarray(x, f32)
    top = np.abs(x).max(-1, keepdims=True)
    top = np.where(np.isfinite(top), top, f32("nan"))
    hashed = (x.view(np.uint32) + np.arange(x.shape[-1], dtype=np.uint32)) * np.uint32(0x9E3779B1)
    dither = (hashed >> 9).astype(f32) * f32(2.0**-23) - f32(0.5)
    codes = np.rint(np.nan_to_num(fma(x, np.where(top < 2.0**-100, 0, f32(32512) / top), dither)))
    return codes.astype(np.int64), np.where(top < 2.0**-100, 0, top / f32(2032))


def sums(a, b):
    (a_hi, a_lo), (b_hi, b_lo) = ((hi := (q + 128) >> 8, q - 256 * hi) for q in (a, b.swapaxes(-1, -2)))
    total = 256 * (a_hi @ b_hi) + a_hi @ b_lo + a_lo @ b_hi
    assert np.abs(total).max() < 2**31
    return total.astype(f32)


@np.errstate(all="ignore")
def product(a, b):
    """a b', for factors with their terms along the last axis."""
    total = f32(0)
    for first in range(0, a.shape[-1], 128):
        (left, left_scale), (right, right_scale) = (quantize(x[..., first : first + 128]) for x in (a, b))
        total = fma(sums(left, right), left_scale * right_scale.swapaxes(-1, -2), total)
    return total


def weight(x):
    power = x * f32(1.44269502)
    whole = np.rint(np.maximum(power, f32(-61)))
    result = f32(0.009582853)
    for coefficient in (0.055906426, 0.24024099, 0.69312418, 1):
        result = fma(result, power - whole, f32(coefficient))
    return np.where(power < -60, f32(0), result * np.exp2(whole))


def _extend(total, weights, codes):
    ours, scale = quantize(weights)
    return fma(sums(ours, codes.T), scale, total)


@np.errstate(all="ignore")
def attention(q, k, v, g, scale, visible, mask=0.0, kept=1.0):
    """For one head: the output, and the gradients of q, k and v."""
    (qc, qs), (kc, ks), (vc, vs), (gc, gs) = map(quantize, (q, k, v, g))
    scale, kept = f32(scale), np.broadcast_to(f32(kept), visible.shape)
    scores = np.where(visible, fma(sums(qc, kc) * (qs * scale), ks.T, f32(mask)), f32("-inf"))
    top, runs, out = np.full((len(q), 1), np.finfo(f32).min), np.zeros((4, len(q), 1), f32), f32(0)
    for first in range(0, len(k), 64):
        keys = slice(first, first + 64)
        earlier, top = top, np.fmax(top, np.fmax.reduce(scores[:, keys], 1, keepdims=True))
        shrink, e = weight(earlier - top), weight(scores[:, keys] - top)
        runs *= shrink
        for j in range(e.shape[1]):
            runs[j // 16] += e[:, j, None]
        out = _extend(out * shrink, np.where(e == 0, e, e * kept[:, keys] * vs[keys].T), vc[keys])
    total = (runs[0] + runs[1]) + (runs[2] + runs[3])
    inverse = np.where(total == 0, f32(0), f32(1) / total)
    out = out * inverse

    pitch = next(pitch for pitch in (32, 64, 128) if pitch >= max(q.shape[1], v.shape[1]))
    chains = np.zeros((4, len(q), 1), f32)
    for j in range(g.shape[1]):
        chains[4 * j // pitch] = fma(g[:, j, None], out[:, j, None], chains[4 * j // pitch])
    p = weight(scores - top) * inverse
    change = p * (sums(gc, vc) * gs * vs.T * kept - ((chains[0] + chains[1]) + (chains[2] + chains[3])))

    def sweep(probabilities, weights, codes):
        total, weights = f32(0), np.where(probabilities == 0, f32(0), weights)
        for first in range(0, len(codes), 64):
            total = _extend(total, weights[:, first : first + 64], codes[first : first + 64])
        return total

    dq, dk = sweep(p, change * (ks * scale).T, kc), sweep(p.T, change.T * (qs * scale).T, qc)
    return out, dq, dk, sweep(p.T, (p * kept).T * gs.T, gc)
