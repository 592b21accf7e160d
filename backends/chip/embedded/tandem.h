/* The Tandem chip's runtime: freestanding C99 for a little-endian host, with no allocation and no global state.
 *
 *   tandem_open, tandem_set_dims, fill each tandem_input, tandem_run, read each tandem_output
 */

#ifndef TANDEM_H
#define TANDEM_H

#include <stddef.h>
#include <stdint.h>

#include "tandem_chip.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TANDEM_OK,
  TANDEM_RUNNING,
  TANDEM_NO_CHIP,
  TANDEM_WRONG_CHIP,
  TANDEM_WRONG_IMAGE,
  TANDEM_BAD_MEMORY,
  TANDEM_OUT_OF_MEMORY,
  TANDEM_BAD_DIMS,
  TANDEM_BAD_MODEL,
  TANDEM_BUSY,
  TANDEM_NOT_STARTED,
  TANDEM_FAULTED,
  TANDEM_CHECK_FAILED,
  TANDEM_NOT_SERVED,
  TANDEM_CYCLE_LIMIT,
  TANDEM_STOPPED,
  TANDEM_STUCK
} tandem_status;

/* A model's generated header fills in the types from here to tandem_model. */

typedef struct {
  const char *name;
  int32_t min, max;
} tandem_dim;

/* A dense row-major array in the workspace. Its functions take the size of each dynamic dimension. */
typedef struct {
  const char *name;
  tandem_dtype dtype; /* This is the type in memory, where int64 is int32 and float64 is float32. */
  unsigned rank;
  int64_t (*shape)(const int32_t *dims, unsigned axis);
  int64_t (*offset)(const int32_t *dims);
  int64_t (*bytes)(const int32_t *dims);
  float scale; /* If this is not 0, an element is a code that stands for scale * (code - zero_point). */
  int32_t zero_point;
} tandem_tensor;

typedef enum { TANDEM_FEED, TANDEM_RECEIVE, TANDEM_FAIL } tandem_request_kind;

/* What a running program may ask of its host: to fill some tensors, to read them, or to end with a message. */
typedef struct {
  tandem_request_kind kind;
  uint32_t channel;
  const char *message;
  unsigned tensor_count;
  const tandem_tensor *tensors;
} tandem_request;

typedef struct {
  uint32_t config, features, digest;
  uint32_t image_bytes, program_words, weights_offset;
  int64_t (*workspace_bytes)(const int32_t *dims);
  int64_t (*mailbox_offset)(const int32_t *dims);
  unsigned dim_count;
  const tandem_dim *dims;
  unsigned input_count;
  const tandem_tensor *inputs;
  unsigned output_count;
  const tandem_tensor *outputs;
  unsigned request_count;
  const tandem_request *requests;
} tandem_model;

typedef struct tandem_runtime tandem_runtime;

/* How the host reaches the chip. Every function may be NULL, and is passed `context`. */
typedef struct {
  volatile void *registers;
  /* Contiguous memory for the image and the workspace, as the host addresses it and as the chip does. It may start
   * anywhere, and what lies before the first multiple of TANDEM_ALIGNMENT is not used. */
  void *memory;
  uint32_t bus_address;
  size_t memory_bytes;
  void *context;
  /* These replace accesses to `registers`. */
  uint32_t (*read_register)(void *context, uint32_t address);
  void (*write_register)(void *context, uint32_t address, uint32_t word);
  /* These write the host's cache back to memory, and discard it. A range may start and end inside a line. */
  void (*clean_cache)(void *context, void *start, size_t bytes);
  void (*invalidate_cache)(void *context, void *start, size_t bytes);
  /* tandem_run calls this between polls. It may sleep until the interrupt, which only the end of a run raises, so
   * it needs a timeout if there are requests or a cycle limit. */
  void (*wait)(void *context);
  /* This fills or reads the tandem_data of each of the request's tensors, and returns 0, or else ends the run. */
  int (*serve)(void *context, tandem_runtime *runtime, const tandem_request *request);
} tandem_host;

typedef struct {
  uint32_t code; /* This is one of TANDEM_FAULT_. */
  uint32_t pc, instruction[TANDEM_INSTRUCTION_BYTES / 4];
  int32_t index, limit; /* These describe an index fault. */
} tandem_fault;

/* One model on one chip. Several may take turns on a chip, each with memory of its own. A run that another one stops,
 * or follows before it has been polled to its end, gives TANDEM_STOPPED. */
struct tandem_runtime {
  const tandem_host *host;
  const tandem_model *model;
  int32_t dims[TANDEM_SCALARS - TANDEM_SCALAR_FIRST_DIM];
  tandem_fault fault;            /* This is set after TANDEM_FAULTED. */
  const tandem_request *request; /* This is set after TANDEM_CHECK_FAILED and TANDEM_NOT_SERVED. */
  /* The rest is private. */
  uint8_t *workspace;
  uint32_t image_address;
  size_t capacity, workspace_bytes, mailbox_offset;
  tandem_status opened, sized, outcome;
};

/* Checks the chip and the image, stops any run, and copies the image to memory, in which it may already lie. The host
 * and the model must outlive the runtime. After an error, later calls return it too. */
tandem_status tandem_open(tandem_runtime *runtime, const tandem_host *host, const tandem_model *model,
                          const void *image, size_t image_bytes);

/* Sets the sizes of all dynamic dimensions, if the model has any. Tensors move when they change. */
tandem_status tandem_set_dims(tandem_runtime *runtime, const int32_t *dims, unsigned count);

/* These return a tensor's place in memory, or NULL if there is no such tensor or no valid dims are set. */
void *tandem_data(const tandem_runtime *runtime, const tandem_tensor *tensor);
void *tandem_input(const tandem_runtime *runtime, unsigned index);
void *tandem_output(const tandem_runtime *runtime, unsigned index);

/* Returns the tensor with this name, or NULL. */
const tandem_tensor *tandem_find(const tandem_tensor *tensors, unsigned count, const char *name);

/* Starts a run and polls it to its end. A cycle limit of 0 is none. */
tandem_status tandem_run(tandem_runtime *runtime, uint64_t cycle_limit);

tandem_status tandem_start(tandem_runtime *runtime);

/* Serves a waiting request, and returns TANDEM_RUNNING or how the latest run ended. */
tandem_status tandem_poll(tandem_runtime *runtime);

/* Ends a run early, once what it has dispatched has retired. */
tandem_status tandem_stop(tandem_runtime *runtime);

/* Reads one of TANDEM_COUNTER_, during a run or after it. It gives 0 if tandem_open failed. */
uint64_t tandem_counter(const tandem_runtime *runtime, uint32_t counter);

const char *tandem_status_text(tandem_status status);
const char *tandem_fault_name(uint32_t code);

static inline int64_t tandem_floor_div(int64_t a, int64_t b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t tandem_positive_part(int64_t a) { return a > 0 ? a : 0; }

#ifdef __cplusplus
}
#endif

#endif
