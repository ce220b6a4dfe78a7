/* The C interface of trueattn. Every function may be called from several threads at once. */
#ifndef TRUEATTN_H_
#define TRUEATTN_H_

#include "trueattn/attention.h"
#include "trueattn/base.h"
#include "trueattn/functions.h"
#include "trueattn/layers.h"

#endif /* TRUEATTN_H_ */
