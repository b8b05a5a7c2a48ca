//! How fast a batch is going, and how long it has left.

use std::collections::VecDeque;
use std::time::Duration;

/// The rate is that of each device's last images, up to this many, since a batch may go on to another model or size.
const WINDOW: usize = 32;

pub struct Pace {
    total: usize,
    devices: usize,
    ended: usize,
    /// When each of the last renders ended, counted from the start.
    times: VecDeque<Duration>,
}

impl Pace {
    pub fn new(total: usize, devices: usize) -> Self {
        Self { total, devices: devices.max(1), ended: 0, times: VecDeque::new() }
    }

    pub fn ended(&self) -> usize {
        self.ended
    }

    /// Counts a render that ended this long after the start, and returns the rate and the time left, in words.
    pub fn count(&mut self, now: Duration) -> String {
        self.ended += 1;
        self.times.push_back(now);
        if self.times.len() > WINDOW * self.devices + 1 {
            self.times.pop_front();
        }
        // Devices tend to finish together, so only whole rounds are timed. The first round includes loading the model, and
        // counts only while there is no other.
        let last = self.times.len() - 1;
        let seconds = match self.ended.saturating_sub(self.devices).min(last) / self.devices * self.devices {
            0 => now.as_secs_f64() / self.ended.max(self.devices.min(self.total)) as f64,
            images => now.saturating_sub(self.times[last - images]).as_secs_f64() / images as f64,
        };
        let rate = match seconds.max(1e-6) {
            seconds @ ..1.0 => format!("{:.1} images a second", 1.0 / seconds),
            seconds @ ..60.0 => format!("{:.1} images a minute", 60.0 / seconds),
            seconds => format!("{:.1} images an hour", 3600.0 / seconds),
        };
        let left = (seconds * self.total.saturating_sub(self.ended) as f64).ceil() as u64;
        format!("{rate}, {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60)
    }
}
