//! Streams, events and graphs. Work runs as it is submitted; vector clocks say whether its order was assured.

use std::collections::hash_map::Entry;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use super::DRIVER;
use super::device::Device;
use crate::fault::{Fault, Result, Status, fail};
use crate::machine::{Clock, Launch, Order};
use crate::{Defect, LaunchRecord};

#[derive(Default)]
pub struct Stream {
    clock: Clock,
    settled: u64,
    /// The position of its last kernel.
    pub last_launch: u64,
    capture: Option<Capture>,
}

/// When an event was last recorded, and what it then stood for.
pub type Event = Option<(Instant, Clock)>;

struct Capture {
    thread: ThreadId,
    /// Whether it restricts other threads too (`CU_STREAM_CAPTURE_MODE_GLOBAL`).
    global: bool,
    invalidated: bool,
    launches: Vec<(u64, Launch)>,
}

impl Device {
    /// Refuses a call that may synchronise while a capture that it would disturb is under way.
    pub fn forbid_in_capture(&mut self, call: &str) -> Result {
        let thread = std::thread::current().id();
        self.invalidate(call, |_, capture| capture.global || capture.thread == thread)
    }

    fn invalidate(&mut self, call: &str, disturbs: impl Fn(u64, &Capture) -> bool) -> Result {
        for (handle, stream) in &mut self.streams.0 {
            if let Some(capture) = stream.capture.as_mut().filter(|capture| disturbs(*handle, capture)) {
                capture.invalidated = true;
                fail!(CaptureUnsupported, "{call} is not allowed while a stream is capturing");
            }
        }
        Ok(())
    }

    /// Puts an operation that cannot be captured at the end of a stream.
    pub fn enqueue(&mut self, handle: u64, call: &str) -> Result<Order> {
        self.invalidate(call, |capturing, _| capturing == handle)?;
        self.advance(handle, false)
    }

    fn advance(&mut self, handle: u64, overlapped: bool) -> Result<Order> {
        let stream = self.streams.get(handle)?;
        stream.clock.merge(&self.host);
        stream.settled = if overlapped { stream.settled.max(self.host.get(handle)) } else { stream.clock.get(handle) };
        stream.clock.tick(handle);
        Ok(Order { stream: handle, clock: stream.clock.clone(), settled: stream.settled })
    }

    /// Puts a copy or a fill at the end of a stream. No launch overlaps those.
    pub fn enqueue_transfer(&mut self, handle: u64) -> Result<Order> {
        let order = self.enqueue(handle, "a transfer")?;
        self.streams.get(handle)?.settled += 1;
        Ok(order)
    }

    pub fn launch(&mut self, stream: u64, function: u64, launch: Launch) -> Result {
        self.validate(function, &launch)?;
        match &mut self.streams.get(stream)?.capture {
            Some(_) if launch.overlapped && DRIVER.config.driver < 12030 => {
                fail!(CaptureUnsupported, "capturing a programmatic dependent launch needs a CUDA 12.3 driver")
            }
            Some(capture) => capture.launches.push((function, launch)),
            None => self.execute(stream, &launch, false)?,
        }
        Ok(())
    }

    /// `first` marks a graph's first kernel, which overlaps nothing.
    fn execute(&mut self, stream: u64, launch: &Launch, first: bool) -> Result {
        let order = self.advance(stream, launch.overlapped && !first)?;
        self.streams.get(stream)?.last_launch = order.clock.get(stream);
        let record = LaunchRecord {
            kernel: launch.kernel.name.clone(),
            blocks: launch.blocks(),
            threads: launch.threads(),
            shared_bytes: launch.shared_bytes,
            overlapped: launch.overlapped,
            wanted_blocks: launch.kernel.min_blocks,
            resident_blocks: self.config.resident_blocks(launch.threads(), launch.shared_bytes),
        };
        let counters = self.report.kernels.entry(record.kernel.clone()).or_default();
        counters.launches += 1;
        self.report.launches += 1;
        if !self.report.grids.contains(&record) {
            self.report.grids.push(record);
        }
        let defect = self.config.defect.filter(|_| launch.overlapped);
        if defect == Some(Defect::OverlapCrashes) {
            super::crash();
        }
        if self.config.fail_launch == Some(self.report.launches) || defect == Some(Defect::OverlapFaults) {
            self.broken = Some(Fault::new(Status::LaunchFailed, "unspecified launch failure".into()));
        } else if !self.config.dry && defect != Some(Defect::Overlap) {
            self.broken = launch.run(&mut self.memory, &order, counters).err().map(|f| f.at(&launch.kernel.name));
        } else if self.config.sampled {
            let sample = match self.samples.entry((launch.kernel.name.clone(), launch.grid, launch.arguments.clone())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(launch.sample(&mut self.memory, &order)?),
            };
            counters.add(sample, 1.0);
            let alike = self.report.by_blocks.entry(launch.kernel.name.clone()).or_default();
            let alike = alike.entry(launch.blocks()).or_default();
            alike.add(sample, 1.0);
            alike.launches += 1;
            // A launch lasts as long as its busiest multiprocessor works, on products if it has any.
            let work = Some(sample.f16_products + sample.int8_products).filter(|products| *products > 0);
            let work = work.map_or(sample.instructions, |products| products >> 12);
            let waves = launch.blocks().div_ceil(self.config.sms as u64);
            self.sampled_time += Duration::from_nanos(waves * work / launch.blocks());
        }
        self.broken.clone().map_or(Ok(()), Err)
    }

    pub fn synchronize(&mut self, stream: u64) -> Result {
        self.forbid_in_capture("a wait")?;
        let order = self.enqueue(stream, "a wait")?;
        self.host.merge(&order.clock);
        self.report.host_waits += 1;
        self.complete_transfers()
    }

    pub fn synchronize_all(&mut self) -> Result {
        self.invalidate("cuCtxSynchronize", |_, _| true)?;
        self.streams.0.values().for_each(|stream| self.host.merge(&stream.clock));
        self.report.host_waits += 1;
        self.complete_transfers()
    }

    pub fn record(&mut self, event: u64, stream: u64) -> Result {
        let order = self.enqueue(stream, "an event")?;
        let now = if self.config.sampled { self.sampled_time } else { Instant::now() };
        *self.events.get(event)? = Some((now, order.clock));
        Ok(())
    }

    /// Makes a stream, or with none the host, wait for an event.
    pub fn wait(&mut self, stream: Option<u64>, event: u64) -> Result {
        let clock = self.events.get(event)?.clone().map(|(_, clock)| clock).unwrap_or_default();
        if let Some(stream) = stream {
            self.enqueue(stream, "waiting for an outside event")?;
            self.streams.get(stream)?.clock.merge(&clock);
        } else {
            self.forbid_in_capture("a wait")?;
            self.host.merge(&clock);
            self.report.host_waits += 1;
            self.complete_transfers()?;
        }
        Ok(())
    }

    pub fn elapsed_milliseconds(&mut self, start: u64, end: u64) -> Result<f32> {
        let (Some((start, _)), Some((end, clock))) = (self.events.get(start)?.clone(), self.events.get(end)?.clone())
        else {
            fail!(InvalidHandle, "an event was never recorded");
        };
        if self.streams.0.keys().any(|stream| clock.get(*stream) > self.host.get(*stream)) {
            fail!(InvalidValue, "an event is timed before the host has waited for it");
        }
        Ok(end.duration_since(start).as_secs_f32() * 1e3)
    }

    pub fn begin_capture(&mut self, stream: u64, global: bool) -> Result {
        self.invalidate("a second capture", |capturing, _| capturing == stream)?;
        let capture = Capture { thread: std::thread::current().id(), global, invalidated: false, launches: Vec::new() };
        self.streams.get(stream)?.capture = Some(capture);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: u64) -> Result<u64> {
        match self.streams.get(stream)?.capture.take() {
            None => fail!(InvalidValue, "the stream is not capturing"),
            Some(capture) if capture.thread != std::thread::current().id() => {
                fail!(CaptureInvalidated, "a capture must end on the thread that began it")
            }
            Some(capture) if capture.invalidated => fail!(CaptureInvalidated, "an earlier error spoilt the capture"),
            Some(capture) => Ok(self.graphs.add(capture.launches.into())),
        }
    }

    pub fn launch_graph(&mut self, graph: u64, stream: u64) -> Result {
        self.enqueue(stream, "a graph launch")?;
        self.report.graph_launches += 1;
        if self.config.defect == Some(Defect::Graphs) {
            return Ok(());
        }
        for (index, (function, launch)) in self.graphs.get(graph)?.clone().iter().enumerate() {
            self.functions.get(*function)?;
            self.execute(stream, launch, index == 0)?;
        }
        Ok(())
    }
}
