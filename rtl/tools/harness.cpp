// The Verilated core with the reference memory and an AXI4-Lite master, as a library that Python loads.
// The build defines BUS_BYTES, MEMORY_LATENCY, LINKS, LINK_BYTES and LINK_LATENCY, and LINK_WIRES(x) in links.h.

#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "Vtandem.h"
#include "links.h"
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
};

// The signals of one of the core's AXI masters.
struct Master {
  CData &arvalid, &arready, &arlen, &rvalid, &rready, &rresp, &rlast;
  CData &awvalid, &awready, &awlen, &wvalid, &wready, &wlast, &bvalid, &bready, &bresp;
  IData &araddr, &awaddr;
  void *rdata, *wdata, *wstrb;
};
#define MASTER(x)                                                                                              \
  Master {                                                                                                     \
    x##_arvalid, x##_arready, x##_arlen, x##_rvalid, x##_rready, x##_rresp, x##_rlast, x##_awvalid,            \
        x##_awready, x##_awlen, x##_wvalid, x##_wready, x##_wlast, x##_bvalid, x##_bready, x##_bresp,          \
        x##_araddr, x##_awaddr, &x##_rdata, &x##_wdata, &x##_wstrb                                             \
  }

struct Memory {
  uint8_t* bytes = nullptr;
  uint64_t size = 0;
};

// Two independent channels, each a beat a cycle, that take any number of requests and answer after a fixed time.
// A burst that breaks AXI's rules, by crossing 4 KiB or with a wrong wlast, is answered with an error.
template <int WIDTH>
struct MemoryPort {
  Memory& memory;
  Master bus;
  std::deque<Burst> reads, writes, responses;

  bool holds(uint64_t address) const { return address + WIDTH <= memory.size; }

  void drive(uint64_t now) const {
    bus.arready = bus.awready = 1;
    bus.wready = !writes.empty();
    if ((bus.rvalid = !reads.empty() && reads.front().due <= now)) {
      const Burst& burst = reads.front();
      if (holds(burst.address)) std::memcpy(bus.rdata, memory.bytes + burst.address, WIDTH);
      bus.rresp = holds(burst.address) ? burst.response : DECODE_ERROR;
      bus.rlast = burst.beats == 1;
    }
    if ((bus.bvalid = !responses.empty() && responses.front().due <= now)) bus.bresp = responses.front().response;
  }

  void sample(uint64_t now) {
    if (bus.rvalid && bus.rready) advance(reads);
    if (bus.bvalid && bus.bready) responses.pop_front();
    if (bus.wvalid && bus.wready) write_beat(now);
    if (bus.arvalid) reads.push_back(request(now + MEMORY_LATENCY, bus.araddr, bus.arlen + 1));
    if (bus.awvalid) writes.push_back(request(0, bus.awaddr, bus.awlen + 1));
  }

  void write_beat(uint64_t now) {
    Burst& burst = writes.front();
    const auto *data = static_cast<const uint8_t*>(bus.wdata), *strobes = static_cast<const uint8_t*>(bus.wstrb);
    if (!holds(burst.address)) burst.response = DECODE_ERROR;
    for (int i = 0; i < WIDTH && holds(burst.address); i++)
      if (strobes[i / 8] >> i % 8 & 1) memory.bytes[burst.address + i] = data[i];
    if (bus.wlast != (burst.beats == 1)) burst.response = SLAVE_ERROR;
    burst.due = now + MEMORY_LATENCY;
    if (burst.beats == 1) responses.push_back(burst);
    advance(writes);
  }

  static Burst request(uint64_t due, uint64_t address, int beats) {
    return {due, address, beats, address % 4096 + beats * WIDTH > 4096 ? SLAVE_ERROR : OKAY};
  }

  static void advance(std::deque<Burst>& bursts) {
    bursts.front().address += WIDTH;
    if (--bursts.front().beats == 0) bursts.pop_front();
  }
};

// The signals of one way of a link.
struct Wires {
  CData &valid, &credit;
  void* data;
};
#define WIRES(x) Wires{x##_valid, x##_credit, &x##_data}

// What one core puts on a link comes out at another LINK_LATENCY cycles later.
struct Cable {
  Wires from, to;
  struct {
    CData valid, credit;
    uint8_t data[LINK_BYTES];
  } line[LINK_LATENCY] = {};
  int slot = 0;

  void shift() {
    auto& stage = line[slot];
    to.valid = stage.valid;
    to.credit = stage.credit;
    if (stage.valid) std::memcpy(to.data, stage.data, LINK_BYTES);
    stage.valid = from.valid;
    stage.credit = from.credit;
    if (stage.valid) std::memcpy(stage.data, from.data, LINK_BYTES);
    slot = (slot + 1) % LINK_LATENCY;
  }
};

struct Bench {
  VerilatedContext context;
  Vtandem core{&context};
  Memory memory;
  MemoryPort<BUS_BYTES> port{memory, MASTER(core.m_axi)};
#if LINKS
  MemoryPort<LINK_BYTES> link_port{memory, MASTER(core.l_axi)};
#endif
  std::vector<Wires> tx{LINK_WIRES(tx)}, rx{LINK_WIRES(rx)};
  std::deque<Cable> cables;            // These cables end at this core.
  std::vector<Bench*> clocked{this};  // These cores share its clock.
  uint64_t now = 0;
  uint64_t cycle = 0;  // This counts from the start of the run.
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
    for (Bench* bench : clocked) bench->fall();
    const T sampled = signal;
    for (Bench* bench : clocked) bench->rise();
    return sampled;
  }

  void fall() {
    port.drive(now);
#if LINKS
    link_port.drive(now);
#endif
    if (clocked.size() > 1)
      for (Cable& cable : cables) cable.shift();
    edge(0);
  }

  void rise() {
    if (!core.rst) port.sample(now);
#if LINKS
    if (!core.rst) link_port.sample(now);
#endif
    if (watching) note();
    now++;
    cycle = core.trace_counting ? cycle + 1 : 0;
    edge(1);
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

void bench_close(Bench* bench) {
  Verilated::threadContextp(&bench->context);  // A model's destructor uses whichever context was made last.
  delete bench;
}

void bench_attach(Bench* bench, uint8_t* bytes, uint64_t size) {
  bench->memory.bytes = bytes;
  bench->memory.size = size;
}

void bench_connect(Bench* bench, uint32_t link, Bench* other) {
  bench->cables.push_back({other->tx[link ^ 1], bench->rx[link]});
}

// Clocks these cores, which include this one, together from now on, and connects their cables.
void bench_share_clock(Bench* bench, Bench** all, uint64_t count) { bench->clocked.assign(all, all + count); }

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
