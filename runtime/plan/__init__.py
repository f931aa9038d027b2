"""From a stream program and one call's sizes to instruction streams.

`program` evaluates the stream program to launches. Each launch is made regular (`staging`), gets
tile sizes and a place on the array (`schedule`), a routine for the cores (`emitter`) and waves of
transfers (`waves`). `stream` joins the waves of a dispatch.
"""
