//! A stream, and the memory and graphs that live in its order.

use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, bail};
use cudarc::driver::sys::{self, CUresult};

use super::card::{Card, Shared, lock};
use super::driver::{check, fetch};
use super::kernel::Launch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// Its blocks go ahead of other streams' waiting ones, so short kernels do not queue behind long ones.
    Urgent,
}

pub struct Stream {
    card: Arc<Card>,
    /// Locked for each call, and for the whole of a capture: another thread may drop a buffer at any time, and its
    /// free must not end up in the graph.
    handle: Mutex<Shared<sys::CUstream>>,
}

impl Stream {
    pub fn new(card: Arc<Card>, priority: Priority) -> Result<Arc<Stream>> {
        card.bind()?;
        let (doing, mut normal, mut urgent) = ("creating a stream", 0, 0);
        // SAFETY: the pointers are to locals.
        let handle = unsafe {
            check(sys::cuCtxGetStreamPriorityRange(&mut normal, &mut urgent), doing)?;
            let priority = if priority == Priority::Urgent { urgent } else { normal };
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            fetch(doing, |stream| sys::cuStreamCreateWithPriority(stream, flags, priority))?
        };
        let stream = Arc::new(Stream { card, handle: Mutex::new(Shared(handle)) });
        lock(&stream.card.streams).push(Arc::downgrade(&stream));
        Ok(stream)
    }

    pub fn card(&self) -> &Arc<Card> {
        &self.card
    }

    fn with<T>(&self, call: impl FnOnce(sys::CUstream) -> Result<T>) -> Result<T> {
        self.card.bind()?;
        call(lock(&self.handle).0)
    }

    pub fn finish(&self) -> Result<()> {
        // Unlocked while it waits, which is most of the time, or `alone` might never get its turn.
        let stream = self.with(Ok)?;
        // SAFETY: the stream is alive, and only this thread would begin a capture on it.
        check(unsafe { sys::cuStreamSynchronize(stream) }, "running kernels")
    }

    /// Does `work` while the card's other streams are idle, so that they do not disturb a measurement.
    pub fn alone<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.card.bind()?;
        let streams = lock(&self.card.streams);
        let others = Vec::from_iter(
            streams.iter().filter(|other| !std::ptr::eq(other.as_ptr(), self)).filter_map(Weak::upgrade),
        );
        let held = Vec::from_iter(others.iter().map(|other| lock(&other.handle)));
        for stream in &held {
            // SAFETY: the stream is alive and locked.
            check(unsafe { sys::cuStreamSynchronize(stream.0) }, "running kernels")?;
        }
        work()
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.with(|stream| {
            // SAFETY: from pageable memory, the driver has taken its copy of `bytes` by the time it returns.
            let status = unsafe { sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream) };
            check(status, "copying to the card")
        })
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // The copy would wait too, but inside the driver, where it can hold up other threads' calls.
        self.finish()?;
        self.with(|stream| {
            // SAFETY: to pageable memory, the copy is complete when the driver returns.
            let status = unsafe { sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream) };
            check(status, "copying from the card")
        })
    }

    pub fn launch(&self, launch: &Launch) -> Result<()> {
        self.with(|stream| submit(stream, launch))
    }

    /// Records launches as a graph, without running them.
    pub fn capture(self: &Arc<Self>, launches: &[Launch]) -> Result<Graph> {
        let doing = "recording a graph";
        // SAFETY: the stream is alive and locked, and each call fills its result. The capture is always ended.
        let executable = self.with(|stream| unsafe {
            // In this mode other threads may allocate and wait meanwhile.
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            check(sys::cuStreamBeginCapture_v2(stream, mode), doing)?;
            let submitted = launches.iter().try_for_each(|launch| submit(stream, launch));
            let graph = match fetch(doing, |graph| sys::cuStreamEndCapture(stream, graph)) {
                Ok(graph) => graph,
                Err(error) => return submitted.and(Err(error)),
            };
            let executable =
                submitted.and_then(|()| fetch(doing, |out| sys::cuGraphInstantiateWithFlags(out, graph, 0)));
            let _ = sys::cuGraphDestroy(graph);
            executable
        })?;
        Ok(Graph { executable, stream: self.clone() })
    }

    /// The seconds that a launch takes on the card, at best, in some runs after one to warm up.
    pub fn time(&self, launch: &Launch, runs: usize) -> Result<f64> {
        let doing = "timing a kernel";
        self.with(|stream| {
            let marks = (0..=runs).map(|_| Event::new()).collect::<Result<Vec<_>>>()?;
            // SAFETY: the events and the stream are alive, and the last event has been waited for when they are read.
            unsafe {
                for mark in &marks {
                    submit(stream, launch)?;
                    check(sys::cuEventRecord(mark.0, stream), doing)?;
                }
                check(sys::cuEventSynchronize(marks[runs].0), doing)?;
                marks.windows(2).try_fold(f64::INFINITY, |best, pair| {
                    let milliseconds = fetch(doing, |time| sys::cuEventElapsedTime(time, pair[0].0, pair[1].0))?;
                    Ok(best.min(f64::from(milliseconds) / 1e3))
                })
            }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: nothing else refers to the stream.
        let _ = self.with(|stream| check(unsafe { sys::cuStreamDestroy_v2(stream) }, "closing a stream"));
    }
}

fn submit(stream: sys::CUstream, Launch { call, function, overlapped }: &Launch) -> Result<()> {
    // `CU_LAUNCH_PARAM_BUFFER_POINTER`, `_BUFFER_SIZE` and `_END`. Passed so, the argument's size can be checked.
    let size = call.argument.len();
    let mut extra =
        [1, call.argument.as_ptr() as usize, 2, &raw const size as usize, 0].map(|word| word as *mut c_void);
    // SAFETY: all zeros is a valid attribute, which is ignored.
    let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
    attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    let config = sys::CUlaunchConfig {
        gridDimX: call.grid[0] as u32,
        gridDimY: call.grid[1] as u32,
        gridDimZ: call.grid[2] as u32,
        blockDimX: call.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: call.shared_bytes as u32,
        hStream: stream,
        attrs: &mut attribute,
        numAttrs: u32::from(*overlapped),
    };
    // SAFETY: the driver copies the argument before it returns. The addresses in it are of resources that the program
    // keeps alive, and the shapes were checked when it was recorded.
    check(unsafe { sys::cuLaunchKernelEx(&config, function.0, null_mut(), extra.as_mut_ptr()) }, "launching a kernel")
}

struct Event(sys::CUevent);

impl Event {
    fn new() -> Result<Event> {
        // SAFETY: the call fills its result.
        unsafe { fetch("creating an event", |event| sys::cuEventCreate(event, 0)) }.map(Event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the event.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

pub struct Graph {
    executable: sys::CUgraphExec,
    stream: Arc<Stream>,
}

impl Graph {
    pub fn launch(&self) -> Result<()> {
        // SAFETY: as for the launches that it recorded.
        self.stream.with(|stream| check(unsafe { sys::cuGraphLaunch(self.executable, stream) }, "launching a graph"))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a run that is under way finish first.
        let _ = self.stream.with(|_| check(unsafe { sys::cuGraphExecDestroy(self.executable) }, "freeing a graph"));
    }
}

/// The card refused an allocation, which is no fault of the kernels.
#[derive(Debug)]
pub struct OutOfMemory(String);

impl fmt::Display for OutOfMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for OutOfMemory {}

/// An allocation, which is freed after the work queued on its stream.
pub struct Memory {
    address: u64,
    bytes: usize,
    stream: Arc<Stream>,
}

impl Memory {
    pub fn new(stream: &Arc<Stream>, bytes: u64) -> Result<Memory> {
        let (card, mut address) = (&stream.card, 0);
        // SAFETY: the pointer is to a local.
        let status = stream.with(|stream| unsafe {
            Ok(match card.has_pools {
                true => sys::cuMemAllocAsync(&mut address, bytes as usize, stream),
                false => sys::cuMemAlloc_v2(&mut address, bytes as usize),
            })
        })?;
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let memory = card.memory()?;
            let [wanted, free, total] = [bytes, memory.free, memory.total].map(|bytes| bytes.div_ceil(1 << 20));
            bail!(OutOfMemory(format!(
                "{card} is out of memory: {wanted} MiB more are needed, and {free} of {total} MiB are free; close \
                 other programs that use the card, or choose a smaller variant or a shorter --duration"
            )));
        }
        check(status, "allocating memory")?;
        Ok(Memory { address, bytes: bytes as usize, stream: stream.clone() })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn clear(&self) -> Result<()> {
        // SAFETY: the range is this allocation.
        self.stream
            .with(|stream| check(unsafe { sys::cuMemsetD8Async(self.address, 0, self.bytes, stream) }, "clearing"))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: only this stream uses the memory, and either way its queued work comes first.
        let _ = self.stream.with(|stream| unsafe {
            if self.stream.card.has_pools {
                return check(sys::cuMemFreeAsync(self.address, stream), "freeing");
            }
            check(sys::cuStreamSynchronize(stream), "freeing")?;
            check(sys::cuMemFree_v2(self.address), "freeing")
        });
    }
}
