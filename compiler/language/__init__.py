"""The functions of the language. `npuc` exports each, and a `.npu` file has them unqualified."""
