//! The table of counters. A counter's position is its place in the stats file: only append.

/// One of a set of counters.
pub trait Counter: Copy + 'static {
    const ALL: &'static [Self];

    /// Its position in [`Self::ALL`] and in the file.
    fn index(self) -> usize;

    /// Its name in JSON. A dot puts it in a nested object.
    fn name(self) -> &'static str;
}

macro_rules! counters {
    ($($(#[$doc:meta])* $set:ident { $($variant:ident $name:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $set {
            $($variant,)*
        }

        impl Counter for $set {
            const ALL: &'static [Self] = &[$(Self::$variant,)*];

            #[inline]
            fn index(self) -> usize {
                self as usize
            }

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    )*};
}

impl RingCounter {
    /// The completion error that it counts, in words.
    pub fn error(self) -> Option<&'static str> {
        Some(match self {
            Self::ErrorFlushed => "the queue pair is in its error state",
            Self::ErrorNoAnswer => "the peer's device does not answer",
            Self::ErrorNotReady => "the peer has no receive buffer",
            Self::ErrorRemoteAccess => "the peer refused a write",
            Self::ErrorRemoteOperation => "the peer could not carry out a request",
            Self::ErrorLocalBuffer => "a buffer is too short or not registered",
            Self::ErrorOther => "the device failed",
            _ => return None,
        })
    }
}

counters! {
    /// What is counted for each socket.
    SocketCounter {
        RingBytesSent "ring.bytes_sent",
        RingSends "ring.sends",
        RingBytesReceived "ring.bytes_received",
        RingReceives "ring.receives",
        KernelBytesSent "kernel.bytes_sent",
        KernelSends "kernel.sends",
        KernelBytesReceived "kernel.bytes_received",
        KernelReceives "kernel.receives",
        SendWouldBlock "send_would_block",
        ReceiveWouldBlock "receive_would_block",
        SendErrors "send_errors",
        ReceiveErrors "receive_errors",
        Borrows "borrows",
        GiveBacks "give_backs",
        DroppedQueueFull "drops.queue_full",
        DroppedUnread "drops.unread",
        Retransmissions "ring.retransmissions",
        RingSendWouldBlock "ring.send_would_block",
        RingReceiveWouldBlock "ring.receive_would_block",
        RingSendErrors "ring.send_errors",
        RingReceiveErrors "ring.receive_errors",
    }

    /// What is counted for each ring.
    RingCounter {
        Completions "completions",
        Batches "batches",
        DoorbellsRung "doorbells_rung",
        RulesInstalled "rules.installed",
        RulesRemoved "rules.removed",
        RulesRefused "rules.refused",
        DroppedNoSink "drops.no_sink",
        DroppedStaleTag "drops.stale_tag",
        DroppedSinkFull "drops.sink_full",
        DroppedMalformed "drops.malformed",
        DroppedChecksum "drops.checksum",
        DroppedForeign "drops.foreign",
        DroppedUnsupported "drops.unsupported",
        DroppedByDevice "drops.device",
        FramesSent "frames_sent",
        SendFailures "send_failures",
        DroppedUnacceptable "drops.unacceptable",
        FrameBytesSent "frame_bytes_sent",
        FrameBytesReceived "frame_bytes_received",
        InterruptWaits "interrupt_waits",
        DroppedUnknownOpcode "drops.unknown_opcode",
        DroppedWrongState "drops.wrong_state",
        WorkRequests "work_requests",
        Copies "copies",
        CopiedBytes "copied_bytes",
        OpJoin "opcodes.join",
        OpInvite "opcodes.invite",
        OpOpen "opcodes.open",
        OpOpened "opcodes.opened",
        OpEager "opcodes.eager",
        OpPlaced "opcodes.placed",
        OpConsumed "opcodes.consumed",
        OpCredit "opcodes.credit",
        OpFreeze "opcodes.freeze",
        OpFrozen "opcodes.frozen",
        OpRescue "opcodes.rescue",
        OpClose "opcodes.close",
        OpDetach "opcodes.detach",
        OpFailure "opcodes.failure",
        ErrorFlushed "completion_errors.flushed",
        ErrorNoAnswer "completion_errors.no_answer",
        ErrorNotReady "completion_errors.not_ready",
        ErrorRemoteAccess "completion_errors.remote_access",
        ErrorRemoteOperation "completion_errors.remote_operation",
        ErrorLocalBuffer "completion_errors.local_buffer",
        ErrorOther "completion_errors.other",
        OriginalsOvertaken "originals_overtaken",
    }

    /// What is counted for the whole process.
    ProcessCounter {
        SpinHits "spin_hits",
        Sleeps "sleeps",
        PollSpinHits "poll.spin_hits",
        PollSleeps "poll.sleeps",
    }

    /// What is counted for each epoll set.
    WaitCounter {
        SpinHits "spin_hits",
        Sleeps "sleeps",
    }
}
