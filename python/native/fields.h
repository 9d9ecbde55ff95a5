/* A call's arguments as a list of fields. The list says how to fill the library's struct from
 * positional Python arguments, and tilefish._ops makes the call's torch.ops schema from it. */
#ifndef TILEFISH_PYTHON_FIELDS_H
#define TILEFISH_PYTHON_FIELDS_H

#include "call.h"

typedef struct field field;

/* One way for a value to travel. A schema has no tuples or unions, so it may take several
 * arguments. */
typedef struct kind {
    void (*read)(call *c, const field *f, PyObject *const *arg, void *member);
    int arguments;
    /* Their schema. {name} is the field's, {written} is (!) for an OUTPUT, and {optional} is ? for
     * an OPTIONAL. */
    const char *schema;
} kind;

struct field {
    const char *name; /* NULL ends a list */
    const kind *kind;
    size_t offset;
    int needs; /* of its tensors */
};

extern const kind tensor_kind, int64_kind, int32_kind, float_kind, flag_kind, text_kind;

/* Rows for members of the struct ARGS. The member's C type picks a FIELD's kind. */
// clang-format off
#define ROW(name, member, kind, needs) {name, kind, offsetof(ARGS, member), needs}
#define FIELD_AS(name, member, needs)                                                              \
    ROW(name, member, _Generic(((ARGS *)0)->member, tlf_tensor: &tensor_kind,                      \
                               int64_t: &int64_kind, int32_t: &int32_kind, float: &float_kind),    \
        needs)
#define FIELD(member, needs) FIELD_AS(#member, member, needs)
#define FLAG(member) ROW(#member, member, &flag_kind, 0)
#define VARIANT ROW("variant", exec.variant, &text_kind, 0)
/* Its kind's reader gets the whole struct, to set several members. */
#define COMPOUND(name, kind) {name, kind, 0, 0}
// clang-format on

/* Fills the zeroed struct `args` from exactly the arguments that `fields` takes. */
void read_fields(call *c, const field *fields, PyObject *const *arg, Py_ssize_t count, void *args);

/* The items of a tuple or list, as a new tuple; NULL after a failure. A negative size is any. */
PyObject *read_items(call *c, PyObject *object, const char *name, Py_ssize_t size);

/* A list of (name, its kind's schema, is an OUTPUT, is OPTIONAL). */
PyObject *describe_fields(const field *fields);

#endif
