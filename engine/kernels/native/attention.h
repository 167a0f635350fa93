// Attention that reads keys and values in place: from the cache's pages, or from the same rows as the queries.
#pragma once

#include "formats.h"
#include "threads.h"
#include "tile.h"

namespace attention {

struct Problem {
    const float* q;
    const char *k, *v;
    Kind kind;                     // the dtype of k and v
    Index q_step, k_step, v_step;  // strides between tokens
    Index heads, kv_heads, size;
    Index sequences;
    const int32_t* query_starts;
    // If these are null, each sequence's keys are in the rows of its queries, and every query sees them all.
    const int32_t *kv_lengths, *page_table;
    Index table_width, page_size;
    float* out;

    Index group() const { return heads / kv_heads; }
    Index queries(Index s) const { return query_starts[s + 1] - query_starts[s]; }
    Index keys_seen(Index s, Index query) const {
        return page_table ? kv_lengths[s] - queries(s) + query + 1 : queries(s);
    }
    float scale() const { return LOG2_E / std::sqrt((float)size); }  // scores are in base 2

    // Finds the slots of `count` keys. Keys past `last` repeat its slot, since an unwritten slot may hold NaN.
    void find(Index s, Index first, Index count, Index last, Index* slots) const {
        Index page = page_table ? first / page_size : 0, offset = first - page * page_size;
        for (Index i = 0; i < count; i++) {
            if (first + i > last) {
                slots[i] = slots[i - 1];
            } else if (page_table) {
                slots[i] = page_table[s * table_width + page] * page_size + offset;
                if (++offset == page_size) page++, offset = 0;
            } else {
                slots[i] = query_starts[s] + first + i;
            }
        }
    }
};

// Prefill: each query takes a lane, so the online softmax needs no sum across lanes. A query is one head of a token.

constexpr Index KEY_BLOCK = (PANEL > 32 ? 8 : 16) * TILE_ROWS;  // so that its scores stay in L1
// Each block of queries copies every key that it sees, so large blocks are faster while there are enough to share out.
constexpr Index USUAL_QUERIES = 256, MOST_QUERIES = std::max<Index>(USUAL_QUERIES, 8 * PANEL), BLOCKS_TO_SHARE = 16;

struct QueryBlock {
    Index sequence, kv_head, first, count;
};

struct Softmax {
    Vec highest[TILE_VECTORS], total[TILE_VECTORS];
    Ints keys_seen[TILE_VECTORS];
};

// Fetches the next block's keys and values into L2, in equal shares over `calls` calls of `some`.
class KeyFetcher {
    const char* rows_[2 * KEY_BLOCK];
    Index count_, bytes_, rows_each_, done_ = 0;

  public:
    KeyFetcher(const Problem& p, Index kv_head, const Index* slots, Index keys, Index calls)
        : count_(2 * keys), bytes_(p.size * cache_bytes(p.kind)), rows_each_(ceil_div(count_, calls)) {
        for (Index i = 0; i < keys; i++) {
            rows_[2 * i] = p.k + (slots[i] * p.k_step + kv_head * p.size) * cache_bytes(p.kind);
            rows_[2 * i + 1] = p.v + (slots[i] * p.v_step + kv_head * p.size) * cache_bytes(p.kind);
        }
    }

    INLINE void some() {
        for (const Index end = std::min(count_, done_ + rows_each_); done_ < end; done_++) {
            for (Index at = 0; at < bytes_; at += CACHE_LINE) __builtin_prefetch(rows_[done_] + at, 0, 2);
        }
    }
};

// Attends one panel of queries [size, PANEL] to `count` keys, starting at key number `first`.
__attribute__((noinline)) inline void meet(
    const float* queries, const float* keys, const float* values, Index first, Index count, Index size, Softmax& state,
    float* out, KeyFetcher& next
) {
    alignas(CACHE_LINE) float scores[KEY_BLOCK * PANEL];
    Vec highest[TILE_VECTORS], kept[TILE_VECTORS];
    std::copy_n(state.highest, TILE_VECTORS, highest);
    for (Index key = 0; key < count; key += TILE_ROWS) {
        next.some();
        Vec sums[TILE_ROWS][TILE_VECTORS] = {};
        accumulate(sums, keys + key * size, size, 1, queries, size);
        if (first + key + TILE_ROWS > state.keys_seen[0][0]) {  // the first query sees the fewest
            FOR_TILE(TILE_ROWS) {
                sums[r][v] = int32_t(first + key + r) < state.keys_seen[v] ? sums[r][v] : splat(-INFINITY);
            }
        }
        FOR_TILE(TILE_ROWS) store(scores + (key + r) * PANEL + v * LANES, sums[r][v]);
        FOR_TILE(TILE_ROWS) highest[v] = larger(highest[v], sums[r][v]);
    }
    Vec total[TILE_VECTORS] = {};
    for (float* row = scores; row < scores + count * PANEL; row += PANEL) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const Vec weight = two_to_the(load(row + v * LANES) - highest[v]);
            store(row + v * LANES, weight);
            total[v] += weight;
        }
    }
    for (int v = 0; v < TILE_VECTORS; v++) {
        kept[v] = two_to_the(state.highest[v] - highest[v]);
        state.highest[v] = highest[v];
        state.total[v] = state.total[v] * kept[v] + total[v];
    }
    for (Index channel = 0; channel < size; channel += TILE_ROWS, out += TILE_ROWS * PANEL) {
        next.some();
        with_constant<TILE_ROWS>(size - channel, [&](auto rows) {
            constexpr int ROWS = rows;
            Vec sums[ROWS][TILE_VECTORS];
            FOR_TILE(ROWS) sums[r][v] = load(out + r * PANEL + v * LANES) * kept[v];
            accumulate(sums, values + channel, 1, size, scores, count);
            FOR_TILE(ROWS) store(out + r * PANEL + v * LANES, sums[r][v]);
        });
    }
}

// Transposes LANES rows of `size` values into as many columns of a panel.
inline void to_columns(const float* const (&rows)[LANES], Index size, float scale, float* panel) {
    for (Index c = 0; c < size; c += LANES) {
        Vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = load_up_to(rows[i] + c, size - c) * scale;
        transpose(square);
        for (Index i = 0; i < std::min<Index>(LANES, size - c); i++) store(panel + (c + i) * PANEL, square[i]);
    }
}

// The reverse, with a scale for each column. Only the first `count` rows are written.
inline void to_rows(const float* panel, Index size, Vec scales, float* const (&rows)[LANES], Index count) {
    for (Index c = 0; c < size; c += LANES) {
        Vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = load(panel + std::min(c + i, size - 1) * PANEL) * scales;
        transpose(square);
        for (Index i = 0; i < std::min<Index>(LANES, count); i++) store_up_to(rows[i] + c, square[i], size - c);
    }
}

inline void attend_block(const Problem& p, const QueryBlock& block) {
    const Index s = block.sequence, kv_head = block.kv_head, count = block.count;
    const Index size = p.size, group = p.group(), panels = ceil_div(count, PANEL);
    auto token_of = [&](Index i) { return (block.first + std::min(i, count - 1)) / group; };
    auto head_of = [&](Index i) { return kv_head * group + (block.first + std::min(i, count - 1)) % group; };
    auto column_of = [&](Index i) { return i / PANEL * PANEL * size + i % PANEL; };
    thread_local Scratch own;
    float* queries = own.floats(2 * (panels * PANEL + KEY_BLOCK) * size);
    float *outs = queries + panels * PANEL * size, *keys = outs + panels * PANEL * size;
    float* values = keys + KEY_BLOCK * size;
    std::fill(outs, values, 0.0f);

    Softmax states[MOST_QUERIES / PANEL];
    for (Index i = 0; i < panels * PANEL; i += LANES) {
        Softmax& state = states[i / PANEL];
        const Index v = i % PANEL / LANES;
        const float* rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const Index token = token_of(i + lane);
            rows[lane] = p.q + (p.query_starts[s] + token) * p.q_step + head_of(i + lane) * size;
            state.keys_seen[v][lane] = p.keys_seen(s, token);
        }
        state.highest[v] = splat(-INFINITY);
        state.total[v] = Vec{};
        to_columns(rows, size, p.scale(), queries + column_of(i));
    }

    const Index end = p.keys_seen(s, token_of(count));
    for (Index key = 0; key < end; key += KEY_BLOCK) {
        Index slots[2 * KEY_BLOCK];
        const Index length = std::min(KEY_BLOCK, end - key), following = std::min(KEY_BLOCK, end - key - length);
        p.find(s, key, length + following, end - 1, slots);
        for (Index i = 0; i < length; i++) {
            read_cache(p.kind, p.k, slots[i] * p.k_step + kv_head * size, size, keys + i * size);
            read_cache(p.kind, p.v, slots[i] * p.v_step + kv_head * size, size, values + i * size);
        }
        KeyFetcher next(p, kv_head, slots + length, following, panels * ceil_div(KEY_BLOCK + size, TILE_ROWS));
        for (Index n = 0; n < panels; n++) {
            const Index seen = std::min<Index>(length, states[n].keys_seen[TILE_VECTORS - 1][LANES - 1] - key);
            const Index at = n * PANEL * size;
            if (seen > 0) meet(queries + at, keys, values, key, seen, size, states[n], outs + at, next);
        }
    }

    for (Index i = 0; i < count; i += LANES) {
        float* rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = p.out + ((p.query_starts[s] + token_of(i + lane)) * p.heads + head_of(i + lane)) * size;
        }
        to_rows(outs + column_of(i), size, 1 / states[i / PANEL].total[i % PANEL / LANES], rows, count - i);
    }
}

// Decode: one token's heads would leave most lanes empty, so each key takes a lane. Threads split a long context.

constexpr Index KEY_SPAN = 256;

struct KeyRange {
    Index sequence, token, kv_head, first, count;
};

// Reads one head's keys or values, LANES at a time. float32 is read in place, and other dtypes are upcast into `room`.
struct Reader {
    Kind kind;
    const char* cache;
    Index first, step, size;
    float* room;

    INLINE void fetch(const Index* slots) const {
        const Index bytes = cache_bytes(kind);
        for (int i = 0; i < LANES; i++) {
            const char* row = cache + (first + slots[i] * step) * bytes;
            for (Index at = 0; at < size * bytes; at += CACHE_LINE) __builtin_prefetch(row + at);
        }
    }

    INLINE void read(const Index* slots, const float* (&rows)[LANES]) const {
        fetch(slots + LANES);
        for (int i = 0; i < LANES; i++) {
            if (kind != FLOAT32) read_cache(kind, cache, first + slots[i] * step, size, room + i * size);
            rows[i] = kind == FLOAT32 ? (const float*)cache + first + slots[i] * step : room + i * size;
        }
    }
};

// Writes a partial result for each head of the group: `size` weighted sums, the highest score, and the sum of the
// weights.
inline void attend_span(const Problem& p, const KeyRange& span, float* partial) {
    const Index size = p.size, group = p.group(), padded = round_up(span.count, LANES);
    const float* q = p.q + (p.query_starts[span.sequence] + span.token) * p.q_step + span.kv_head * group * size;
    Index slots[KEY_SPAN + LANES];
    p.find(span.sequence, span.first, padded + LANES, span.first + span.count - 1, slots);
    thread_local Scratch own;
    float *scores = own.floats(group * KEY_SPAN + LANES * size), *room = scores + group * KEY_SPAN;
    const Reader keys{p.kind, p.k, span.kv_head * size, p.k_step, size, room};
    const Reader values{p.kind, p.v, span.kv_head * size, p.v_step, size, room};
    const float* rows[LANES];

    const float scale = p.scale();
    for (Index key = 0; key < padded; key += LANES) {
        keys.read(slots + key, rows);
        for (Index h = 0; h < group; h++) {
            Vec sums[LANES] = {};
            for (Index c = 0; c < size; c += LANES) {
                Vec query = load(q + h * size + c);
                UNROLL for (int i = 0; i < LANES; i++) sums[i] += query * load(rows[i] + c);
            }
            store(scores + h * KEY_SPAN + key, sum_each(sums) * scale);
        }
    }
    values.fetch(slots);
    for (Index h = 0; h < group; h++) {
        float *row = scores + h * KEY_SPAN, *to = partial + h * (size + 2);
        std::fill(row + span.count, row + padded, -INFINITY);
        Vec most = load(row), total = {};
        for (Index key = LANES; key < padded; key += LANES) most = larger(most, load(row + key));
        const float highest = largest(most);
        for (Index key = 0; key < padded; key += LANES) {
            Vec weights = two_to_the(load(row + key) - highest);
            store(row + key, weights);
            total += weights;
        }
        std::fill_n(to, size, 0.0f);
        to[size] = highest;
        to[size + 1] = sum(total);
    }
    for (Index key = 0; key < padded; key += LANES) {
        values.read(slots + key, rows);
        for (Index h = 0; h < group; h++) {
            Vec weights[LANES];
            UNROLL for (int i = 0; i < LANES; i++) weights[i] = splat(scores[h * KEY_SPAN + key + i]);
            float* to = partial + h * (size + 2);
            for (Index c = 0; c < size; c += LANES) {
                Vec total = load(to + c);
                UNROLL for (int i = 0; i < LANES; i++) total += weights[i] * load(rows[i] + c);
                store(to + c, total);
            }
        }
    }
}

// Merges the partial results of the `count` key ranges of one token and KV head.
inline void merge(const Problem& p, const KeyRange& span, const float* partials, Index count) {
    const Index size = p.size, group = p.group(), step = group * (size + 2);
    float* out = p.out + ((p.query_starts[span.sequence] + span.token) * p.heads + span.kv_head * group) * size;
    for (Index h = 0; h < group; h++, out += size, partials += size + 2) {
        float highest = -INFINITY, total = 0;
        for (Index i = 0; i < count; i++) highest = std::max(highest, partials[i * step + size]);
        std::fill_n(out, size, 0.0f);
        for (Index i = 0; i < count; i++) {
            const float* from = partials + i * step;
            const float weight = two_to_the(splat(from[size] - highest))[0];
            total += weight * from[size + 1];
            for (Index c = 0; c < size; c += LANES) store(out + c, load(out + c) + weight * load(from + c));
        }
        for (Index c = 0; c < size; c += LANES) store(out + c, load(out + c) / total);
    }
}

inline void run(const Problem& p, int threads) {
    std::vector<QueryBlock> blocks;
    std::vector<KeyRange> spans;
    std::vector<Index> first_spans;  // of each token and KV head
    const bool plenty = p.query_starts[p.sequences] * p.heads >= BLOCKS_TO_SHARE * threads * MOST_QUERIES;
    const Index most_queries = plenty ? MOST_QUERIES : USUAL_QUERIES;
    for (Index s = 0; s < p.sequences; s++) {
        const Index queries = p.queries(s) * p.group();
        const bool few = (p.queries(s) == 1 || queries <= PANEL / 2) && p.size % LANES == 0;
        const Index parts = std::max(ceil_div(queries, most_queries), ceil_div(threads, p.kv_heads * p.sequences));
        const Index step = round_up(ceil_div(queries, parts), PANEL);
        for (Index kv_head = 0; kv_head < p.kv_heads; kv_head++) {
            for (Index first = 0; !few && first < queries; first += step) {
                blocks.push_back({s, kv_head, first, std::min(step, queries - first)});
            }
            for (Index token = 0; few && token < p.queries(s); token++) {
                first_spans.push_back(spans.size());
                for (Index first = 0, end = p.keys_seen(s, token); first < end; first += KEY_SPAN) {
                    spans.push_back({s, token, kv_head, first, std::min(KEY_SPAN, end - first)});
                }
            }
        }
    }
    // The last queries see the most keys, so they go first.
    parallel_for(blocks.size(), threads, [&](Index i) { attend_block(p, blocks[blocks.size() - 1 - i]); });

    thread_local Scratch shared;
    const Index step = p.group() * (p.size + 2), merges = first_spans.size();
    float* partials = shared.floats(spans.size() * step);
    parallel_for(spans.size(), threads, [&](Index i) { attend_span(p, spans[i], partials + i * step); });
    first_spans.push_back(spans.size());
    for_each_row(merges, step, threads, [&](Index i) {
        merge(p, spans[first_spans[i]], partials + first_spans[i] * step, first_spans[i + 1] - first_spans[i]);
    });
}

}  // namespace attention
