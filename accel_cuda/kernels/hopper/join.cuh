// Joining results over disjoint keys, in a fixed order. A thread takes four columns of one row.

constexpr int QUADS = VALUE_HEAD / 4;

// Weights are taken against the score `top`, in base 2, and `total` is their sum.
struct Part {
  float top = NO_SCORE, total = 0.f;
  float4 columns = {};

  static DEVICE Part of_sink(const Call& call, int head) {
    float sink = SINKS && call.sinks ? sink_of(call, head) : NO_SCORE;
    return sink > NO_SCORE ? Part{sink, 1.f} : Part{};
  }

  // `read(i)` gives another part. AT_ONCE of them share one wait for memory.
  template <int AT_ONCE, class Read>
  DEVICE void add(int count, Read read) {
    _Pragma("unroll 1") for (int first = 0; first < count; first += AT_ONCE) {
      Part parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i < count) parts[i] = read(first + i);
      }
      float raised = top;
      UNROLL for (const Part& part : parts) raised = fmaxf(raised, part.top);
      float shrink = fast_exp2(top - raised);
      top = raised, total *= shrink;
      columns = {columns.x * shrink, columns.y * shrink, columns.z * shrink, columns.w * shrink};
      UNROLL for (const Part& part : parts) {
        float weight = fast_exp2(part.top - top);
        total += weight * part.total;
        columns.x += weight * part.columns.x, columns.y += weight * part.columns.y;
        columns.z += weight * part.columns.z, columns.w += weight * part.columns.w;
      }
    }
  }

  // As the output. `row` counts tokens times heads.
  DEVICE void store(const Call& call, i64 row, u32 quad) const {
    float factor = total == 0.f ? 0.f : __fdividef(1.f, total);
    ((uint2*)call.out)[row * QUADS + quad] = {pack(columns.x * factor, columns.y * factor),
                                              pack(columns.z * factor, columns.w * factor)};
    if (call.lse && quad == 0) call.lse[row] = (top + __log2f(total)) * LN_2;
  }
};

// Joins what `store_partial` left. Any grid will do.
DEVICE void merge_slots(const Call& call) {
  const u32 heads = call.kv_heads * GROUP, spans = (heads * QUADS + blockDim.x - 1) / blockDim.x;
  for (u32 turn = blockIdx.y * gridDim.x + blockIdx.x;; turn += gridDim.x * gridDim.y) {
    const int index = turn / spans;
    const u32 cell = turn % spans * blockDim.x + threadIdx.x;
    const u32 head = cell / QUADS, quad = cell % QUADS;
    Merge merge = {index, index * call.pieces, call.pieces};
    // Read beside the count and not after it, which saves a trip to memory.
    if (!DENSE) *(int4*)&merge = ((const int4*)merges_of(call))[min(index, call.max_merges - 1)];
    if (index >= (DENSE ? call.batch * call.queries : call.work[1])) return;
    if (head >= heads) continue;
    Part sum = Part::of_sink(call, head);
    auto read = [&](int i) {
      const i64 row = (i64)(merge.first_slot + i) * heads + head;
      const float2 stats = call.partial_stats[row];
      return Part{stats.x, stats.y, ((const float4*)call.partials)[row * QUADS + quad]};
    };
    if (merge.slots <= 4) sum.add<4>(merge.slots, read);
    else sum.add<16>(merge.slots, read);
    sum.store(call, (i64)merge.token * heads + head, quad);
  }
}
