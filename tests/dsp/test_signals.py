import numpy as np
import pytest
import torch

from sepmelody.dsp.blocks import SampleQueue, iter_context_slices
from sepmelody.dsp.resample import StreamResampler, resample, resample_array, resample_blocks
from sepmelody.dsp.sequences import normalize_rows
from sepmelody.dsp.stft import istft, stft
from sepmelody.types import Audio


def generate_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sample_count", [1, 100, 639, 640, 5000])
@pytest.mark.parametrize(("window_length", "hop_length"), [(1024, 320), (256, 128)])
def test_stft_matches_torch_and_is_invertible(sample_count, window_length, hop_length):
    signal = generate_noise(2, sample_count).double()
    window = torch.hann_window(window_length, dtype=torch.float64)
    expected = torch.stft(
        signal, window_length, hop_length, window=window, pad_mode="constant", return_complex=True
    )
    spectra = stft(signal, window_length, hop_length)
    torch.testing.assert_close(spectra, expected)
    torch.testing.assert_close(
        istft(spectra, hop_length, sample_count, min_window_sum=1e-8), signal
    )


@pytest.mark.parametrize("sample_count", [319, 639, 640])
def test_window_sum_floor_is_inactive_on_the_default_grid(sample_count):
    signal = generate_noise(sample_count).double()
    torch.testing.assert_close(istft(stft(signal, 1024, 320), 320, sample_count), signal)


@pytest.mark.parametrize("sample_count", range(5100, 5122, 3))
def test_masked_signal_has_no_final_click_at_half_overlap(sample_count):
    signal = generate_noise(sample_count)
    spectra = stft(signal, 1024, 512)
    masked = istft(spectra * (generate_noise(*spectra.shape) > 0), 512, sample_count)
    assert masked.abs().max() < 1.5 * signal.abs().max()


def test_block_resampling_matches_one_shot_resampling():
    audio = Audio(generate_noise(2, 30_000), 44_100)
    blocks = resample_blocks(audio.samples.split(7001, -1), 2, 44_100, 16_000)
    torch.testing.assert_close(torch.cat(list(blocks), -1), resample(audio, 16_000).samples)


def test_stream_resampler_processes_channels_independently():
    samples = generate_noise(3, 9000).double().numpy()
    resampler = StreamResampler(44_100, 16_000, 3)
    blocks = [resampler.process(block) for block in np.array_split(samples, 4, -1)]
    expected = [resample_array(channel, 44_100, 16_000) for channel in samples]
    np.testing.assert_allclose(np.hstack([*blocks, resampler.flush()]), expected, atol=1e-6)


@pytest.mark.parametrize("frame_count", [5, 8, 48, 50])
def test_context_slices_reproduce_a_full_length_convolution(frame_count):
    sequence = generate_noise(1, frame_count)

    def apply_average(values):
        return torch.nn.functional.avg_pool1d(values, 5, 1, 2)

    slices = iter_context_slices(frame_count, block_length=8, context_length=2)
    blocks = [apply_average(sequence[:, window])[:, core] for window, core in slices]
    torch.testing.assert_close(torch.cat(blocks, 1), apply_average(sequence))


def test_sample_queue_returns_every_sample_once():
    signal = generate_noise(2, 100)
    queue = SampleQueue(signal.split(7, -1), 2)
    assert torch.equal(queue.peek(20), signal[:, :20])
    assert torch.equal(torch.cat([queue.read(count) for count in (3, 40, 0, 90)], -1), signal)


def test_dot_products_of_normalized_rows_are_correlations():
    rows = generate_noise(4, 12).double().numpy()
    np.testing.assert_allclose(normalize_rows(rows) @ normalize_rows(rows).T, np.corrcoef(rows))
