// The row shape: reduce each row to a summary, then map its elements. A map alone is the case with
// no summary.
//
// Like the other .inl files here, this has no include guard and no namespace: the CPU includes it
// once for each instruction set, and the GPU once. Each supplies a value type V, a SIMD vector or
// one thread's number, with the functions that the formulas call; TRUEATTN_BODY, the attributes of
// a lambda; and a class At, which stands for one chunk of the rows that the lanes work on:
//
//   load(role, tile or input, field)             the chunk's elements; an Input is a tile that may
//                                                stay in memory, and so is only read
//   produce(role, a, b, body), then store(role, a)
//                                                writes body(i, a[i], b[i]), and spoils input a;
//                                                b may be left out
//   read(role, field), write(role, value, field) a row's own values
//   each(body)                                   calls body(i) for each slot i of a tile
//   sums<N>(body), maximum(tile)                 reduce over the chunk, for each row
//   per_row(body)                                a V from body(row)
//   holds_class(), one_hot(tile)                 where class indices point
//   repeats_columns()                            whether the last chunk had the same columns
//   records()                                    whether this thread writes the row's own values
//
// A program holds its tiles, and gives `Row`, what it knows about a row, and `Summary`, a struct of
// V's that can be merged.

template <class V, int N>
struct Terms {
  V at[N];

  TRUEATTN_INLINE Terms operator+(const Terms& other) const {
    Terms sum;
    for (int i = 0; i < N; ++i) sum.at[i] = at[i] + other.at[i];
    return sum;
  }
};

template <class At, class Body>
TRUEATTN_INLINE typename At::V sum_of(const At& at, const Body& term) {
  using One = Terms<typename At::V, 1>;
  return at.template sums<1>([&](int i) TRUEATTN_BODY { return One{{term(i)}}; }).at[0];
}

// The steps that a program may leave out.
template <class At>
struct RowProgram {
  struct Row {};
  static constexpr bool kSummarizes = false;
  static constexpr bool kApplies = false;

  // Not forced inline: GCC gives an inherited constructor no instruction set.
  explicit RowProgram(const RowProblem& problem) : p(problem) {}

  template <class AnyRow>
  TRUEATTN_INLINE void begin(const At& /*at*/, AnyRow& /*row*/) const {}
  template <class AnyRow>
  TRUEATTN_INLINE void record(const At& /*at*/, const AnyRow& /*row*/) const {}

  const RowProblem& p;
};

// Keeps summaries in the workspace between phases.
template <class At, class Summary>
struct Partials {
  using V = typename At::V;
  static constexpr int kFields = sizeof(Summary) / sizeof(V);  // NOLINT(bugprone-sizeof-expression)
  static_assert(kFields <= kMaxSummaryFields);

  TRUEATTN_INLINE static Summary read(const At& at, i64 part) {
    Summary summary;
    V* fields = reinterpret_cast<V*>(&summary);
    for (int i = 0; i < kFields; ++i) fields[i] = at.read(kPartials, part * kMaxSummaryFields + i);
    return summary;
  }

  TRUEATTN_INLINE static void write(const At& at, i64 part, const Summary& summary) {
    if (!at.records()) return;
    const V* fields = reinterpret_cast<const V*>(&summary);
    for (int i = 0; i < kFields; ++i) at.write(kPartials, fields[i], part * kMaxSummaryFields + i);
  }
};

// Runs one phase on one part of up to `Task::kMaxGroups` groups of rows. `task.at(group, chunk)`
// gives their chunks, which are visited side by side: that is the order of memory.
template <class Layer, class Task>
class RowDriver {
 public:
  TRUEATTN_INLINE RowDriver(Layer& layer, const Task& task, Phase phase, i64 part)
      : p_(layer.p),
        layer_(layer),
        task_(task),
        phase_(phase),
        part_(part),
        first_(part * p_.chunks_per_part),
        end_(lesser(first_ + p_.chunks_per_part, p_.chunks)) {}

  TRUEATTN_INLINE void run() {
    typename Layer::Row rows[Task::kMaxGroups];
    for (int g = 0; g < task_.groups(); ++g) layer_.begin(task_.at(g, first_), rows[g]);
    bool resident = false;
    if constexpr (Layer::kSummarizes) {
      if (p_.summarizes) {
        summarize(rows);
        resident = p_.chunks == 1 && task_.groups() == 1;
      }
    }
    if (phase_ == Phase::kMerge || (phase_ == Phase::kWhole && part_ == 0)) {
      for (int g = 0; g < task_.groups(); ++g) {
        const auto at = task_.at(g, first_);
        if (at.records()) layer_.record(at, rows[g]);
      }
    }
    if constexpr (Layer::kApplies) {
      if (p_.applies && (phase_ == Phase::kWhole || phase_ == Phase::kApply)) apply(rows, resident);
    }
  }

 private:
  TRUEATTN_INLINE void summarize(typename Layer::Row* rows) {
    using Summary = typename Layer::Summary;
    using Kept = Partials<decltype(task_.at(0, 0)), Summary>;
    const bool reads_chunks = phase_ == Phase::kWhole || phase_ == Phase::kSummarize;
    // The pieces are this part's chunks, or all parts, or the merged summary that follows those.
    const i64 first = reads_chunks ? first_ : phase_ == Phase::kMerge ? 0 : p_.parts;
    const i64 end = reads_chunks ? end_ : phase_ == Phase::kMerge ? p_.parts : p_.parts + 1;
    Summary summaries[Task::kMaxGroups];
    for (i64 piece = first; piece < end; ++piece) {
      for (int g = 0; g < task_.groups(); ++g) {
        const auto at = task_.at(g, reads_chunks ? piece : first_);
        if (reads_chunks) layer_.load(at, rows[g]);
        const Summary next = reads_chunks ? layer_.summarize(at, rows[g]) : Kept::read(at, piece);
        summaries[g] = piece == first ? next : layer_.merge(summaries[g], next);
      }
    }
    for (int g = 0; g < task_.groups(); ++g) {
      if (phase_ == Phase::kSummarize || phase_ == Phase::kMerge) {
        Kept::write(task_.at(g, first_), reads_chunks ? part_ : p_.parts, summaries[g]);
      }
      layer_.finish(summaries[g], rows[g]);
    }
  }

  // A resident row is still in the tiles, with all that `summarize` left there.
  TRUEATTN_INLINE void apply(const typename Layer::Row* rows, bool resident) {
    for (i64 chunk = first_; chunk < end_; ++chunk) {
      for (int g = 0; g < task_.groups(); ++g) {
        const auto at = task_.at(g, chunk);
        if (!resident) layer_.load(at, rows[g]);
        layer_.apply(at, rows[g], resident);
      }
    }
  }

  const RowProblem& p_;
  Layer& layer_;
  const Task& task_;
  Phase phase_;
  i64 part_, first_, end_;
};
