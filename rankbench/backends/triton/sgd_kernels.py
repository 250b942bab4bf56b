"""Triton kernels for mini-batch SGD on sampled losses: sampling, scoring and updates.

Results are independent of thread scheduling: the random generator is counter-based, and gradients
are summed as fixed-point integers. The last axis of each grid is the trial. Trials differ only in
run-time values, never in compiled code, so a trial's result is independent of the other trials.
"""

import triton
import triton.language as tl

from rankbench.backends.triton.sgd_losses import sum_slots

MAX_SUM = tl.constexpr(1 << 30)
"""Half of int32's range. A larger sum is reported as divergence before it can overflow."""
_MAX_SQUARED_NORM = tl.constexpr(1e8)
_CURVATURE_SCALE = tl.constexpr(1 / 64)  # relative to the scale of the gradients
_UNROLLED_WORDS = tl.constexpr(32)


@triton.jit(do_not_specialize=["pair_count", "user_count", "item_count", "batch_count"])
def sample_examples(
    trials,
    pairs,
    pair_users,
    samples,
    launch_counter,
    pair_count,
    user_count,
    item_count,
    batch_count,
    EXAMPLES: tl.constexpr,
):
    """Fill `samples` for the next batches. The grid is (example blocks, batches, trials).

    A batch holds row indices of the table, with shape (1 + positives + pool × negatives,
    batch_size). Its first row holds the users, where -1 marks a skipped example.
    """
    trial = tl.program_id(2)
    if tl.load(trials.learning_rate + trial) == 0:
        return
    launch, launches_per_epoch = tl.load(launch_counter), tl.cdiv(batch_count, tl.num_programs(1))
    batch = launch % launches_per_epoch * tl.num_programs(1) + tl.program_id(1)
    examples = tl.program_id(0) * EXAMPLES + tl.arange(0, EXAMPLES)
    stream = (tl.load(trials.seed + trial), launch // launches_per_epoch, batch, examples)
    batch_size = tl.load(trials.batch_size + trial)
    positive_count = tl.load(trials.positive_count + trial)
    candidate_count = tl.load(trials.pool + trial) * tl.load(trials.negative_count + trial)
    output = _locate_batch(trials, trial, samples, tl.program_id(1)) + examples
    in_batch = examples < batch_size

    # Example e of every batch is drawn from stratum e of the pairs. So a user's examples are
    # distributed evenly over the batches, and adjacent examples read the same cache lines.
    stratum_size = batch_count * positive_count
    pair = examples.to(tl.int64) * stratum_size + _draw_integers(stratum_size, stream, 1)
    valid = pair < tl.where(batch < batch_count, pair_count, 0)
    users = tl.load(pair_users + pair, valid, 0)
    start = tl.load(pairs.starts + users)
    degree = (tl.load(pairs.starts + users + 1) - start).to(tl.int32)
    valid &= degree < item_count
    degree, user_items = tl.where(valid, degree, 0), pairs.columns + start
    tl.store(output, tl.where(valid, users, -1), in_batch)
    tl.store(output + batch_size, user_count + tl.load(pairs.columns + pair, valid, 0), in_batch)
    for slot in range(2, 1 + positive_count):
        items = tl.load(user_items + _draw_integers(degree, stream, slot), valid, 0)
        tl.store(output + slot * batch_size, user_count + items, in_batch)

    bit_count = tl.log2(tl.max(degree) + 1.0).to(tl.int32) + 1
    for slot in range(1 + positive_count, 1 + positive_count + candidate_count):
        index = _draw_integers(item_count - degree, stream, slot)
        items = _find_negative_item(user_items, degree, index, bit_count)
        tl.store(output + slot * batch_size, user_count + items, in_batch)


@triton.jit
def _locate_batch(trials, trial, samples, index):
    """Return a pointer to a trial's batch at `index` in the buffer."""
    offset = tl.load(trials.sample_offset + trial)
    return samples + offset + index * tl.load(trials.sample_stride + trial)


@triton.jit
def _draw_integers(limit, stream, slot):
    """Draw an integer in [0, `limit`) for each example."""
    seed, epoch, batch, examples = stream
    zeros = tl.zeros_like(examples)
    bits, _, _, _ = tl.philox(seed, examples, zeros + batch, zeros + slot, zeros + epoch)
    return tl.umulhi(bits, (zeros + limit).to(tl.uint32)).to(tl.int32)


@triton.jit
def _find_negative_item(user_items, degree, index, bit_count):
    """Return the item at `index` among those not in `user_items`, without rejection sampling.

    `user_items[k] - k` such items precede `user_items[k]`. A binary search inverts that count.
    """
    skip_count = tl.zeros_like(index)
    for step in range(bit_count):
        k = skip_count + (1 << (bit_count - 1 - step)) - 1
        is_below = (k < degree) & (tl.load(user_items + k, k < degree, 0) - k <= index)
        skip_count = tl.where(is_below, k + 1, skip_count)
    return index + skip_count


@triton.jit(do_not_specialize=["batch_index"])
def accumulate_gradients(
    trials,
    state,
    samples,
    batch_index,
    scale,
    differentiate_loss: tl.constexpr,
    FIRST_VIOLATOR: tl.constexpr,
    EXAMPLES: tl.constexpr,
    SLOTS: tl.constexpr,
    WORDS: tl.constexpr,
):
    """Score the examples, select their negatives, and add their gradients to the sums.

    Tiles have the axes (example, slot, word). A slot is one item of an example. A word packs two
    columns into 64 bits, which is the widest integer atomic.
    """
    trial = tl.program_id(1)
    batch_size = tl.load(trials.batch_size + trial)
    positive_count = tl.load(trials.positive_count + trial)
    negative_count = tl.load(trials.negative_count + trial)
    word_count = tl.load(trials.word_count + trial)
    word_offset = tl.load(trials.word_offset + trial)
    table = state.table.to(tl.pointer_type(tl.int64)) + word_offset
    sums = state.sums.to(tl.pointer_type(tl.int64)) + word_offset

    examples = tl.program_id(0) * EXAMPLES + tl.arange(0, EXAMPLES)[:, None]
    slots = tl.arange(0, SLOTS)[None, :]
    positive = slots < positive_count
    negative = (slots >= positive_count) & (slots < positive_count + negative_count)
    in_batch = examples < tl.where(tl.load(trials.learning_rate + trial) != 0, batch_size, 0)
    user_samples = _locate_batch(trials, trial, samples, batch_index) + examples
    item_samples = user_samples + (1 + slots) * batch_size
    users = tl.load(user_samples, in_batch, -1)
    items = tl.load(item_samples, in_batch & (positive | negative), 0)
    used = (users >= 0) & (positive | negative)
    scores = _compute_scores(table, word_count, users, items, used, WORDS)

    if FIRST_VIOLATOR:
        draw_weights = trials.draw_weights + tl.load(trials.draw_weight_offset + trial)
        weights = tl.zeros_like(scores) + tl.load(draw_weights)
    for draw in range(1, tl.load(trials.pool + trial)):
        searching = used & negative
        if FIRST_VIOLATOR:
            searching &= scores + 1 <= sum_slots(scores, positive)
        candidates = tl.load(item_samples + draw * negative_count * batch_size, searching, 0)
        candidate_scores = _compute_scores(table, word_count, users, candidates, searching, WORDS)
        replaced = searching & (candidate_scores > scores)
        items = tl.where(replaced, candidates, items)
        scores = tl.where(replaced, candidate_scores, scores)
        if FIRST_VIOLATOR:
            weights = tl.where(replaced, tl.load(draw_weights + draw), weights)

    setting = tl.load(trials.loss_setting + trial)
    gradients = differentiate_loss(
        scores, positive, negative, positive_count, negative_count, setting
    )
    if FIRST_VIOLATOR:  # an example without a violating negative is skipped, also its penalties
        gradients *= sum_slots(weights, negative)
        users = tl.where(sum_slots(gradients, negative) > 0, users, -1)
        used &= users >= 0

    penalties = trials.penalties + trial * (1 + SLOTS)
    _scatter_gradients(
        table,
        sums,
        state.curvatures + tl.load(trials.row_offset + trial),
        word_count,
        users[:, :, None],
        items[:, :, None],
        used[:, :, None],
        scale * tl.where(used, gradients, 0.0)[:, :, None],
        scale * tl.load(penalties),
        scale * tl.load(penalties + 1 + slots)[:, :, None],
        WORDS,
    )


@triton.jit
def _compute_scores(table, word_count, users, items, used, WORDS: tl.constexpr):
    users, items, used = users[:, :, None], items[:, :, None], used[:, :, None]
    products = tl.zeros((items.shape[0], items.shape[1], WORDS), tl.float32)
    for start in range(0, word_count, _UNROLLED_WORDS):
        for part in tl.static_range(0, _UNROLLED_WORDS, WORDS):
            words = start + part + tl.arange(0, WORDS)[None, None, :]
            w0, w1 = _load_words(table, users, users >= 0, words, word_count)
            h0, h1 = _load_words(table, items, used, words, word_count)
            products += w0 * h0
            products += w1 * h1
    return tl.sum(products, 2)


@triton.jit
def _scatter_gradients(
    table,
    sums,
    curvatures,
    word_count,
    users,
    items,
    used,
    gradients,
    user_penalty,
    item_penalties,
    WORDS: tl.constexpr,
):
    lanes = tl.arange(0, WORDS)[None, None, :]
    # In the logistic losses, the absolute gradient of a score bounds its second derivative.
    user_curvature = user_penalty + tl.sum(tl.abs(gradients), 1, keep_dims=True)
    _add_curvature(curvatures + users, user_curvature, users >= 0, lanes)
    _add_curvature(curvatures + items, item_penalties + tl.abs(gradients), used, lanes)
    for start in range(0, word_count, _UNROLLED_WORDS):
        for part in tl.static_range(0, _UNROLLED_WORDS, WORDS):
            words = start + part + lanes
            w0, w1 = _load_words(table, users, users >= 0, words, word_count)
            h0, h1 = _load_words(table, items, used, words, word_count)
            even = tl.sum(gradients * h0, 1, keep_dims=True) + user_penalty * w0
            odd = tl.sum(gradients * h1, 1, keep_dims=True) + user_penalty * w1
            _add_words(sums, users, users >= 0, words, word_count, even, odd)
            even, odd = gradients * w0 + item_penalties * h0, gradients * w1 + item_penalties * h1
            _add_words(sums, items, used, words, word_count, even, odd)


@triton.jit
def _load_words(table, rows, mask, words, word_count):
    bits = tl.load(table + (rows * word_count + words), mask & (words < word_count), 0)
    even, odd = bits.to(tl.int32), (bits >> 32).to(tl.int32)
    return even.to(tl.float32, bitcast=True), odd.to(tl.float32, bitcast=True)


@triton.jit
def _add_words(sums, rows, mask, words, word_count, even, odd):
    """A negative sum in the even column borrows 1 from the odd column: a rounding error."""
    bits = even.to(tl.int32).to(tl.int64) + (odd.to(tl.int32).to(tl.int64) << 32)
    mask &= words < word_count
    tl.atomic_add(sums + (rows * word_count + words), bits, mask, sem="relaxed")


@triton.jit
def _add_curvature(pointers, values, mask, lanes):
    """Add at least 1, which marks the row as updated. `lanes` avoids a layout conversion."""
    increments = (values * _CURVATURE_SCALE).to(tl.int32) + 1
    tl.atomic_add(pointers + lanes, increments, mask & (lanes == 0), sem="relaxed")


@triton.jit(do_not_specialize=["user_count", "row_count"])
def apply_gradients(
    trials, state, user_count, row_count, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Apply the summed gradient to each row that occurs in the batch, and reset the sums.

    All gradients of a row are evaluated at the same point, so their sum can overshoot where
    sequential steps would not. The row's learning rate is limited to `max_step` / curvature.
    """
    trial = tl.program_id(1)
    rate = tl.load(trials.learning_rate + trial)
    width = tl.multiple_of(2 * tl.load(trials.word_count + trial), 16)
    offset = tl.multiple_of(2 * tl.load(trials.word_offset + trial), 16)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    curvatures = state.curvatures + tl.load(trials.row_offset + trial) + rows
    curvature = tl.load(curvatures, rows < tl.where(rate != 0, row_count, 0), 0)
    in_batch = curvature != 0
    max_step = tl.load(trials.max_step + trial) * _CURVATURE_SCALE
    step = tl.minimum(rate / scale, max_step / tl.maximum(curvature, 1))
    constant_column = tl.where(rows < user_count, tl.load(trials.bias_column + trial), -1)

    table, sums = state.table + offset + rows * width, state.sums + offset + rows * width
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = in_batch & (columns < width)
        gradients = tl.load(sums + columns, mask, 0).to(tl.float32)
        values = tl.load(table + columns, mask, 0.0)
        values -= tl.where(columns == constant_column, 0.0, step * gradients)
        tl.store(table + columns, values, mask)
        tl.store(sums + columns, 0, mask)
        squares += tl.where(tl.abs(gradients) < MAX_SUM, values * values, float("inf"))
    squared_norms = tl.sum(squares, 1, keep_dims=True)
    diverged = in_batch & ~(squared_norms < _MAX_SQUARED_NORM)
    tl.store(trials.diverged + trial + tl.zeros_like(rows), 1, diverged)

    tl.debug_barrier()  # other warps may not have read the curvatures or written the rows yet
    tl.store(curvatures, 0, in_batch)
    if tl.load(trials.normalize + trial) != 0:
        inverse_norms = tl.rsqrt(tl.where(in_batch, squared_norms, 1.0))
        for start in range(0, width, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            mask = in_batch & (columns < width)
            tl.store(table + columns, tl.load(table + columns, mask, 0.0) * inverse_norms, mask)
