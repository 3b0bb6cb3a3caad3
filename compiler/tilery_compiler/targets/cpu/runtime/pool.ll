; Spreads a launch over threads. pool.py explains the protocol; it and launch_code.py mirror these.
;
; Two handshakes need `seq_cst`, since in each both sides write one place and then read the other:
; the pool's job with `inside`, and its epoch with `asleep`. Publishing the job also releases the
; caller's writes to the workers, and leaving `inside` releases theirs. Counters order nothing.

; run, record, scratch, its size, programs, threads, the first program, merges
%job = type { ptr, ptr, ptr, i64, i64, i64, i64, i64 }
%pool = type { ptr, i64, i64, i64, ptr }           ; job, epoch, inside, worker count, workers
%worker = type { ptr, i64, i64, ptr }              ; pool, number, asleep, lock
%team = type { ptr, ptr, i64 }                     ; job, omp_get_thread_num, inside

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare void @system_yield()
declare void @poll_for_job(ptr)

; Of the programs taken from a thread's range. Each has a cache line, after all threads' scratch.
define internal ptr @counter(ptr %job, i64 %thread) nounwind {
  %fields = load %job, ptr %job
  %all_scratch = extractvalue %job %fields, 2
  %size = extractvalue %job %fields, 3
  %threads = extractvalue %job %fields, 5
  %all_size = mul i64 %size, %threads
  %first = getelementptr i8, ptr %all_scratch, i64 %all_size
  %counter = getelementptr [64 x i8], ptr %first, i64 %thread
  ret ptr %counter
}

; Before any thread drains the job.
define void @clear_counters(ptr %job) nounwind {
entry:
  %threads_field = getelementptr %job, ptr %job, i32 0, i32 5
  %threads = load i64, ptr %threads_field
  br label %each
each:
  %thread = phi i64 [ 0, %entry ], [ %following, %each ]
  %counter = call ptr @counter(ptr %job, i64 %thread)
  store i64 0, ptr %counter
  %following = add i64 %thread, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %each, label %done
done:
  ret void
}

; Each thread has an equal range of the programs, the same at each launch, so that what it left in
; its caches serves it again. When that is done it steals from the others' ranges.
define void @drain(ptr %job, i64 %thread) nounwind {
entry:
  %threads_field = getelementptr %job, ptr %job, i32 0, i32 5
  %threads = load i64, ptr %threads_field
  %stop = add i64 %thread, %threads
  br label %each
each:
  %turn = phi i64 [ %thread, %entry ], [ %following, %each ]
  %owner = urem i64 %turn, %threads
  call void @drain_range(ptr %job, i64 %thread, i64 %owner)
  %following = add i64 %turn, 1
  %more = icmp ult i64 %following, %stop
  br i1 %more, label %each, label %done
done:
  ret void
}

; Takes programs in order until none is left. Chunks shrink, so that threads finish together,
; but only to about as many programs as the kernel merges, in equal turns.
define internal void @drain_range(ptr %job, i64 %thread, i64 %owner) nounwind {
entry:
  %fields = load %job, ptr %job
  %run = extractvalue %job %fields, 0
  %record = extractvalue %job %fields, 1
  %all_scratch = extractvalue %job %fields, 2
  %size = extractvalue %job %fields, 3
  %programs = extractvalue %job %fields, 4
  %threads = extractvalue %job %fields, 5
  %first = extractvalue %job %fields, 6
  %merges = extractvalue %job %fields, 7
  %offset = mul i64 %thread, %size
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  %counter = call ptr @counter(ptr %job, i64 %owner)
  %fewest = udiv i64 %programs, %threads
  %longer = urem i64 %programs, %threads
  %is_longer = icmp ult i64 %owner, %longer
  %extra = zext i1 %is_longer to i64
  %length = add i64 %fewest, %extra
  %before = mul i64 %owner, %fewest
  %extras_before = call i64 @llvm.umin(i64 %owner, i64 %longer)
  %skipped = add i64 %before, %extras_before
  %start = add i64 %first, %skipped
  %last = call i64 @llvm.usub.sat(i64 %length, i64 1)
  %last_turn = udiv i64 %last, %merges
  %turns = add i64 %last_turn, 1
  %last_of_turn = udiv i64 %last, %turns
  %least = add i64 %last_of_turn, 1
  br label %look
look:
  %taken = load atomic i64, ptr %counter monotonic, align 8
  %left = sub i64 %length, %taken
  %none_left = icmp eq i64 %left, 0
  br i1 %none_left, label %done, label %claim
claim:
  %share = udiv i64 %left, 4
  %wanted = call i64 @llvm.umax(i64 %share, i64 %least)
  %count = call i64 @llvm.umin(i64 %wanted, i64 %left)
  %with_these = add i64 %taken, %count
  %outcome = cmpxchg ptr %counter, i64 %taken, i64 %with_these monotonic monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %work, label %look
work:
  %begin = add i64 %start, %taken
  %end = add i64 %begin, %count
  call void %run(ptr %record, ptr %scratch, i64 %begin, i64 %end)
  br label %look
done:
  ret void
}

; Waits until no thread is `inside` a job, and heeds signals meanwhile.
define void @wait_for(ptr %job, ptr %inside) nounwind {
entry:
  br label %wait
wait:
  %busy = load atomic i64, ptr %inside seq_cst, align 8
  %finished = icmp eq i64 %busy, 0
  br i1 %finished, label %done, label %yield
yield:
  call void @system_yield()
  call void @poll_for_job(ptr %job)
  br label %wait
done:
  ret void
}

; `openmp` starts with GOMP_parallel and omp_get_thread_num. The team keeps PyTorch's size, since
; OpenMP ends and starts threads whenever that changes.
define void @launch_in_team(ptr %openmp, ptr %job) nounwind {
  %functions = load { ptr, ptr }, ptr %openmp
  %parallel = extractvalue { ptr, ptr } %functions, 0
  %thread_number = extractvalue { ptr, ptr } %functions, 1
  %with_job = insertvalue %team zeroinitializer, ptr %job, 0
  %fields = insertvalue %team %with_job, ptr %thread_number, 1
  %team = alloca %team
  store %team %fields, ptr %team
  call void %parallel(ptr @drain_in_team, ptr %team, i32 0, i32 0)
  ret void
}

; The caller waits here, since OpenMP's own barrier is deaf to signals.
define void @drain_in_team(ptr %team) nounwind {
entry:
  %fields = load { ptr, ptr }, ptr %team
  %job = extractvalue { ptr, ptr } %fields, 0
  %thread_number = extractvalue { ptr, ptr } %fields, 1
  %inside = getelementptr %team, ptr %team, i32 0, i32 2
  %number = call i32 %thread_number()
  %thread = zext i32 %number to i64
  %threads_field = getelementptr %job, ptr %job, i32 0, i32 5
  %threads = load i64, ptr %threads_field
  %is_wanted = icmp ult i64 %thread, %threads
  br i1 %is_wanted, label %work, label %done
work:
  %others = atomicrmw add ptr %inside, i64 1 seq_cst
  call void @drain(ptr %job, i64 %thread)
  %all = atomicrmw sub ptr %inside, i64 1 seq_cst
  %is_caller = icmp eq i64 %thread, 0
  br i1 %is_caller, label %wait, label %done
wait:
  call void @wait_for(ptr %job, ptr %inside)
  br label %done
done:
  ret void
}

; For Python, whose own stores could overtake those that filled in the value.
define void @publish(ptr %place, ptr %value) nounwind {
  store atomic ptr %value, ptr %place release, align 8
  ret void
}

define void @launch(ptr %pool, ptr %job) nounwind {
entry:
  %epoch = getelementptr %pool, ptr %pool, i32 0, i32 1
  %inside = getelementptr %pool, ptr %pool, i32 0, i32 2
  %fields = load %pool, ptr %pool
  %count = extractvalue %pool %fields, 3
  %workers = extractvalue %pool %fields, 4
  store atomic ptr %job, ptr %pool seq_cst, align 8
  %last_epoch = atomicrmw add ptr %epoch, i64 1 seq_cst
  br label %each
each:
  %index = phi i64 [ 0, %entry ], [ %following, %awake ]
  %asleep = getelementptr %worker, ptr %workers, i64 %index, i32 2
  %was_asleep = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %must_wake = trunc i64 %was_asleep to i1
  br i1 %must_wake, label %wake, label %awake
wake:
  %lock_field = getelementptr %worker, ptr %workers, i64 %index, i32 3
  %lock = load ptr, ptr %lock_field
  call void @PyThread_release_lock(ptr %lock)
  br label %awake
awake:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %each, label %work
work:
  call void @drain(ptr %job, i64 0)
  store atomic ptr null, ptr %pool seq_cst, align 8
  call void @wait_for(ptr %job, ptr %inside)
  ret void
}

define void @serve(ptr %self) nounwind {
entry:
  %fields = load %worker, ptr %self
  %pool = extractvalue %worker %fields, 0
  %number = extractvalue %worker %fields, 1
  %lock = extractvalue %worker %fields, 3
  %asleep = getelementptr %worker, ptr %self, i32 0, i32 2
  %epoch = getelementptr %pool, ptr %pool, i32 0, i32 1
  %inside = getelementptr %pool, ptr %pool, i32 0, i32 2
  br label %join
join:
  %seen = load atomic i64, ptr %epoch seq_cst, align 8
  %others = atomicrmw add ptr %inside, i64 1 seq_cst
  %job = load atomic ptr, ptr %pool seq_cst, align 8
  %too_late = icmp eq ptr %job, null
  br i1 %too_late, label %leave, label %work
work:
  call void @drain(ptr %job, i64 %number)
  br label %leave
leave:
  %all = atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %spin
spin:  ; A few hundred microseconds: launches often come in bursts, and waking takes tens.
  %turns = phi i64 [ 0, %leave ], [ %turned, %yield ]
  %now = load atomic i64, ptr %epoch seq_cst, align 8
  %news = icmp ne i64 %now, %seen
  br i1 %news, label %join, label %yield
yield:
  call void @system_yield()
  %turned = add i64 %turns, 1
  %patient = icmp ult i64 %turned, 500
  br i1 %patient, label %spin, label %doze
doze:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %latest = load atomic i64, ptr %epoch seq_cst, align 8
  %just_missed = icmp ne i64 %latest, %seen
  br i1 %just_missed, label %retract, label %sleep
retract:  ; If the caller saw the flag first, it releases the lock, and that must be consumed.
  %still_set = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %unseen = trunc i64 %still_set to i1
  br i1 %unseen, label %join, label %sleep
sleep:
  %acquired = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %join
}
