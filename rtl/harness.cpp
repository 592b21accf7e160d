// The Verilated core with the reference memory and an AXI4-Lite master, as a library that Python loads.
// The build defines BUS_BYTES and MEMORY_LATENCY.

#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "Vtandem.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace {

constexpr int UNITS = 4;
constexpr uint8_t OKAY = 0, SLAVE_ERROR = 2, DECODE_ERROR = 3;

struct Burst {
  uint64_t due, address;
  int beats;
  uint8_t response;

  Burst(uint64_t due, uint64_t address, int beats)
      : due(due), address(address), beats(beats) {
    response = address % 4096 + beats * BUS_BYTES > 4096 ? SLAVE_ERROR : OKAY;
  }
};

// Two independent channels, each a beat a cycle, that take any number of requests and answer after a fixed time.
// A burst that breaks AXI's rules, by crossing 4 KiB or with a wrong wlast, is answered with an error.
struct Memory {
  uint8_t* bytes = nullptr;
  uint64_t size = 0;
  std::deque<Burst> reads, writes, responses;

  bool holds(uint64_t address) const { return address + BUS_BYTES <= size; }

  void drive(Vtandem& core, uint64_t now) const {
    core.m_axi_arready = core.m_axi_awready = 1;
    core.m_axi_wready = !writes.empty();
    if ((core.m_axi_rvalid = !reads.empty() && reads.front().due <= now)) {
      const Burst& burst = reads.front();
      if (holds(burst.address)) std::memcpy(&core.m_axi_rdata, bytes + burst.address, BUS_BYTES);
      core.m_axi_rresp = holds(burst.address) ? burst.response : DECODE_ERROR;
      core.m_axi_rlast = burst.beats == 1;
    }
    if ((core.m_axi_bvalid = !responses.empty() && responses.front().due <= now))
      core.m_axi_bresp = responses.front().response;
  }

  void sample(const Vtandem& core, uint64_t now) {
    if (core.m_axi_rvalid && core.m_axi_rready) advance(reads);
    if (core.m_axi_bvalid && core.m_axi_bready) responses.pop_front();
    if (core.m_axi_wvalid && core.m_axi_wready) write_beat(core, now);
    if (core.m_axi_arvalid) reads.emplace_back(now + MEMORY_LATENCY, core.m_axi_araddr, core.m_axi_arlen + 1);
    if (core.m_axi_awvalid) writes.emplace_back(0, core.m_axi_awaddr, core.m_axi_awlen + 1);
  }

  void write_beat(const Vtandem& core, uint64_t now) {
    Burst& burst = writes.front();
    const auto* data = reinterpret_cast<const uint8_t*>(&core.m_axi_wdata);
    const auto* strobes = reinterpret_cast<const uint8_t*>(&core.m_axi_wstrb);
    if (!holds(burst.address)) burst.response = DECODE_ERROR;
    for (int i = 0; i < BUS_BYTES && holds(burst.address); i++)
      if (strobes[i / 8] >> i % 8 & 1) bytes[burst.address + i] = data[i];
    if (core.m_axi_wlast != (burst.beats == 1)) burst.response = SLAVE_ERROR;
    burst.due = now + MEMORY_LATENCY;
    if (burst.beats == 1) responses.push_back(burst);
    advance(writes);
  }

  static void advance(std::deque<Burst>& bursts) {
    bursts.front().address += BUS_BYTES;
    if (--bursts.front().beats == 0) bursts.pop_front();
  }
};

struct Bench {
  VerilatedContext context;
  Vtandem core{&context};
  Memory memory;
  uint64_t now = 0;
  uint64_t cycle = 0;  // Within the run.
  bool watching = false;
  std::deque<uint64_t> starts[UNITS];
  std::vector<uint64_t> spans;  // Four numbers each: unit, word, start, retirement.
#if VM_TRACE
  std::unique_ptr<VerilatedVcdC> waves;  // One for each recording, since its time cannot go back.
  uint64_t first = 0, last = 0;
#endif

  // Returns what `signal` held just before the clock rose.
  template <typename T>
  T tick(const T& signal) {
    memory.drive(core, now);
    edge(0);
    const T sampled = signal;
    if (!core.rst) memory.sample(core, now);
    if (watching) note();
    now++;
    cycle = core.trace_counting ? cycle + 1 : 0;
    edge(1);
    return sampled;
  }

  void edge(bool level) {
    core.clk = level;
    core.eval();
#if VM_TRACE
    if (core.trace_counting && first <= cycle && cycle <= last && waves) waves->dump(2 * cycle + !level);
#endif
  }

  void note() {
    for (int unit = 0; unit < UNITS; unit++) {
      if (core.trace_started >> unit & 1) starts[unit].push_back(cycle);
      if (!(core.trace_retiring >> unit & 1)) continue;
      spans.insert(spans.end(), {uint64_t(unit), core.trace_pcs >> 16 * unit & 0xFFFF, starts[unit].front(), cycle + 1});
      starts[unit].pop_front();
    }
  }
};

}  // namespace

extern "C" {

Bench* bench_open() {
  auto* bench = new Bench;
#if VM_TRACE
  bench->context.traceEverOn(true);
#endif
  bench->core.rst = 1;
  bench->tick(bench->core.rst);
  bench->core.rst = 0;
  bench->core.s_axi_bready = bench->core.s_axi_rready = 1;
  bench->core.s_axi_wstrb = 0xF;
  return bench;
}

void bench_close(Bench* bench) { delete bench; }

void bench_attach(Bench* bench, uint8_t* bytes, uint64_t size) {
  bench->memory.bytes = bytes;
  bench->memory.size = size;
}

uint32_t bench_read(Bench* bench, uint32_t address) {
  Vtandem& core = bench->core;
  core.s_axi_araddr = address;
  for (core.s_axi_arvalid = 1; !bench->tick(core.s_axi_arready);) {}
  core.s_axi_arvalid = 0;
  while (!core.s_axi_rvalid) bench->tick(core.s_axi_rvalid);
  return bench->tick(core.s_axi_rdata);
}

void bench_write(Bench* bench, uint32_t address, uint32_t word) {
  Vtandem& core = bench->core;
  core.s_axi_awaddr = address;
  core.s_axi_wdata = word;
  for (core.s_axi_awvalid = core.s_axi_wvalid = 1; !bench->tick(core.s_axi_awready);) {}
  for (core.s_axi_awvalid = core.s_axi_wvalid = 0; !bench->tick(core.s_axi_bvalid);) {}
}

void bench_wait(Bench* bench, uint64_t cycles, const uint32_t* mailbox) {
  while (cycles-- && !(mailbox && *mailbox) && !bench->tick(bench->core.irq)) {}
}

void bench_watch(Bench* bench, bool watching) { bench->watching = watching; }

// Hands over the spans noted so far. `into` may be null, to ask only how many numbers they come to.
uint64_t bench_spans(Bench* bench, uint64_t* into) {
  const uint64_t count = bench->spans.size();
  if (into) {
    std::copy(bench->spans.begin(), bench->spans.end(), into);
    bench->spans.clear();
  }
  return count;
}

#if VM_TRACE
// Records these cycles of the next run. A null path ends the recording.
bool bench_record(Bench* bench, const char* path, uint64_t first, uint64_t last) {
  bench->waves.reset(path ? new VerilatedVcdC : nullptr);
  if (!path) return false;
  bench->first = first;
  bench->last = last;
  bench->core.trace(bench->waves.get(), 99);
  bench->waves->open(path);
  return bench->waves->isOpen();
}
#endif
}
