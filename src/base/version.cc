#include "trueattn/base.h"

const char* trueattn_version() { return TRUEATTN_VERSION; }
