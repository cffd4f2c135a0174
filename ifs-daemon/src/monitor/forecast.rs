//! Forecasts a series as the Network Weather Service does: several cheap predictors run side by side, and the one with
//! the least recent error gives the forecast.

use std::collections::VecDeque;

const WINDOW: usize = 31;
/// How much of a predictor's error is remembered from one sample to the next.
const ERROR_MEMORY: f64 = 0.9;

#[derive(Clone, Copy)]
enum Predictor {
    /// The mean of this many of the newest samples.
    Mean(usize),
    Median(usize),
    /// Exponential smoothing, with this gain.
    Smoothed(f64),
}

const PREDICTORS: [Predictor; 7] = [
    Predictor::Mean(1),
    Predictor::Mean(5),
    Predictor::Mean(WINDOW),
    Predictor::Median(5),
    Predictor::Median(WINDOW),
    Predictor::Smoothed(0.5),
    Predictor::Smoothed(0.1),
];

#[derive(Debug, Default)]
pub struct Forecaster {
    /// Newest first.
    samples: VecDeque<f64>,
    guesses: [f64; PREDICTORS.len()],
    errors: [f64; PREDICTORS.len()],
}

impl Forecaster {
    pub fn observe(&mut self, sample: f64) {
        if self.samples.is_empty() {
            self.guesses.fill(sample);
        }
        self.samples.truncate(WINDOW - 1);
        self.samples.push_front(sample);
        let newest = |count| self.samples.iter().copied().take(count);
        for ((predictor, guess), error) in PREDICTORS.iter().zip(&mut self.guesses).zip(&mut self.errors) {
            *error = *error * ERROR_MEMORY + (sample - *guess).abs();
            *guess = match *predictor {
                Predictor::Mean(count) => newest(count).sum::<f64>() / newest(count).len() as f64,
                Predictor::Median(count) => median(newest(count)).unwrap_or(sample),
                Predictor::Smoothed(gain) => *guess + gain * (sample - *guess),
            };
        }
    }

    pub fn forecast(&self) -> Option<f64> {
        let best = self.guesses.iter().zip(&self.errors).min_by(|a, b| a.1.total_cmp(b.1));
        best.filter(|_| !self.samples.is_empty()).map(|(&guess, _)| guess)
    }
}

/// Returns the median. Of an even count, that is the higher of the middle two.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = f64>) -> Option<f64> {
        let mut forecaster = Forecaster::default();
        samples.into_iter().for_each(|sample| forecaster.observe(sample));
        forecaster.forecast()
    }

    #[test]
    fn starts_from_nothing() {
        assert_eq!((after([]), after([3.0])), (None, Some(3.0)));
    }

    #[test]
    fn follows_a_step_at_once_and_a_ramp_closely() {
        assert_eq!(after([1.0; 40].into_iter().chain([8.0])), Some(8.0));
        assert_eq!(after((0..50).map(f64::from)), Some(49.0));
    }

    #[test]
    fn ignores_a_spike_where_spikes_are_usual() {
        assert_eq!(after((1..=70).map(|n| if n % 7 == 0 { 100.0 } else { 2.0 })), Some(2.0));
    }

    #[test]
    fn averages_noise() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut forecaster = Forecaster::default();
        let (mut error, mut naive_error, mut last) = (0.0, 0.0, 0.5);
        for _ in 0..2000 {
            let sample = random.f64();
            error += (forecaster.forecast().unwrap_or(0.5) - sample).abs();
            naive_error += (std::mem::replace(&mut last, sample) - sample).abs();
            forecaster.observe(sample);
        }
        assert!(error < 0.85 * naive_error, "{error} against {naive_error}");
    }
}
