/* The text of a tuning file, to a table. These are pure functions of their bytes.
 *
 *     tilefish-tuning 1
 *     NVIDIA H100 80GB HBM3 | nvfp4_gemm m=16 n=4096 k=7168 | name,splits=4  # a comment
 */
#ifndef TLF_CORE_TUNING_FILE_H
#define TLF_CORE_TUNING_FILE_H

#include "core/status.h"

#define TLF_FIELD_BYTES(type, field) sizeof(((type *)0)->field)
enum {
    TLF_GPU_NAME_BYTES = TLF_FIELD_BYTES(tlf_device_info, name),
    TLF_PROBLEM_BYTES = TLF_FIELD_BYTES(tlf_call_info, problem),
    TLF_VARIANT_BYTES = TLF_FIELD_BYTES(tlf_call_info, variant)
};

/* Words are one space apart, however the file has them. */
typedef struct tlf_tuning_entry {
    char gpu[TLF_GPU_NAME_BYTES];
    char problem[TLF_PROBLEM_BYTES];
    char variant[TLF_VARIANT_BYTES];
    size_t line;
} tlf_tuning_entry;

typedef struct tlf_tuning_table {
    tlf_tuning_entry *entries; /* sorted; the owner frees them */
    size_t count;
} tlf_tuning_table;

/* A message begins "source:line: ". `table` is written only on success. */
tlf_status tlf_tuning_parse(const char *source, const char *text, size_t bytes,
                            tlf_tuning_table *table);

/* The variant of the file's last entry for this GPU and problem, or NULL. */
const char *tlf_tuning_search(const tlf_tuning_table *table, const char *gpu, const char *problem);

#endif
