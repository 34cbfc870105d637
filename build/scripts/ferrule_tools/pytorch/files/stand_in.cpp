// The start of a library that stands in for CUDA. stand_ins.py appends one line for each symbol.

#include <stdexcept>

extern "C" {

// A selector replaces this text with one that names the package and the torch.
const char *ferrule_unavailable_reason = "This copy of torch has no CUDA libraries.";

__attribute__((used)) static void unavailable() asm("unavailable");
static void unavailable() { throw std::runtime_error(ferrule_unavailable_reason); }

__attribute__((used)) static long no_device() asm("no_device");
static long no_device() { return 100; }  // cudaErrorNoDevice

__attribute__((used)) static const char *no_device_text() asm("no_device_text");
static const char *no_device_text() { return "no CUDA-capable device is detected"; }

__attribute__((used)) static void *storage() asm("storage");
static void *storage() { return new void *[512](); }

extern const void *class_type_info[] asm("_ZTVN10__cxxabiv117__class_type_infoE");
}

#define FUNCTION(id, name, body) extern "C" void id() asm(name) __attribute__((alias(#body)));
#define TABLE(id, name) const void *id[8] asm(name);
// pybind11 reads the type_info of each class that it binds while a module is imported.
#define TYPE(id, name, type) const void *id[2] asm(name) = {class_type_info + 2, type};
