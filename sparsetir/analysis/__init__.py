"""Works out which accesses of a loop nest can meet. Private to the compiler.

TVM's own analysis gives up at an index that is read from memory. This one knows what calls
check: that an indptr never falls, and that indices stay below their axis's length.
"""
