; The functions of base.py on Windows.

declare i32 @CloseHandle(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare ptr @FlsGetValue(i32)
declare i32 @FlsSetValue(i32, ptr)
declare i32 @GetActiveProcessorCount(i16)
declare i32 @GetCurrentThreadId()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare void @Sleep(i32)
declare i32 @SwitchToThread()
declare i32 @WaitForSingleObject(ptr, i32)
declare ptr @__p__environ()

; Whole seconds are taken apart, since ticks times 10^9 would overflow within the hour.
define i64 @system_now() {
  %answer = alloca i64
  call i32 @QueryPerformanceFrequency(ptr %answer)
  %rate = load i64, ptr %answer
  call i32 @QueryPerformanceCounter(ptr %answer)
  %ticks = load i64, ptr %answer
  %seconds = udiv i64 %ticks, %rate
  %left = urem i64 %ticks, %rate
  %whole = mul i64 %seconds, 1000000000
  %scaled = mul i64 %left, 1000000000
  %rest = udiv i64 %scaled, %rate
  %now = add i64 %whole, %rest
  ret i64 %now
}

define void @system_yield() {
  call i32 @SwitchToThread()
  ret void
}

; A millisecond may last 16, so the shortest sleeps only give way to other threads.
define void @system_sleep(i64 %microseconds) {
  %narrow = trunc i64 %microseconds to i32
  %rounded = add i32 %narrow, 900
  %milliseconds = udiv i32 %rounded, 1000
  call void @Sleep(i32 %milliseconds)
  ret void
}

define i64 @system_cores() {
  %count = call i32 @GetActiveProcessorCount(i16 -1)  ; ALL_PROCESSOR_GROUPS
  %wide = zext i32 %count to i64
  ret i64 %wide
}

define i64 @system_thread() {
  %thread = call i32 @GetCurrentThreadId()
  %wide = zext i32 %thread to i64
  ret i64 %wide
}

define i1 @system_start(ptr %handle, ptr %run, ptr %argument) {
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %run, ptr %argument, i32 0, ptr null)
  store ptr %thread, ptr %handle
  %started = icmp ne ptr %thread, null
  ret i1 %started
}

define void @system_join(i64 %handle) {
  %thread = inttoptr i64 %handle to ptr
  call i32 @WaitForSingleObject(ptr %thread, i32 -1)  ; INFINITE
  call i32 @CloseHandle(ptr %thread)
  ret void
}

define ptr @system_local(i64 %key) {
  %index = trunc i64 %key to i32
  %value = call ptr @FlsGetValue(i32 %index)
  ret ptr %value
}

define void @system_set_local(i64 %key, ptr %value) {
  %index = trunc i64 %key to i32
  call i32 @FlsSetValue(i32 %index, ptr %value)
  ret void
}

define ptr @system_environment() {
  %place = call ptr @__p__environ()
  %table = load ptr, ptr %place
  ret ptr %table
}
