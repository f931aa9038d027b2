"""One model of a core's compiler. It gives the cycles, the program bytes and the stack of any code.

It follows Peano's rules, and works on generic form, so the passes and the timing model share it.
"""
