//! The blocks of a capture file, with one interface for each process.

use std::time::Duration;

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use sockaccel_core::sys::clock;

use super::frames::Frame;

const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

#[derive(Default)]
pub struct Totals {
    pub packets: u64,
    pub dropped: u64,
}

impl Totals {
    /// Returns how many of all the `dropped` are new.
    fn note_drops(&mut self, dropped: u64) -> u64 {
        let new = dropped.saturating_sub(self.dropped);
        self.dropped += new;
        new
    }
}

pub struct Pcapng {
    writer: PcapNgWriter<Vec<u8>>,
    snap_length: usize,
    pub totals: Vec<Totals>,
}

impl Pcapng {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>, snap_length: u32) -> Result<Self> {
        let (mut writer, mut totals) = (PcapNgWriter::new(Vec::new())?, Vec::new());
        for name in names {
            writer.write_pcapng_block(InterfaceDescriptionBlock {
                // tcpdump refuses a file with two link types, so local flows get Ethernet too.
                linktype: DataLink::ETHERNET,
                snaplen: snap_length,
                options: vec![
                    InterfaceDescriptionOption::IfName(name.into()),
                    InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
                ],
            })?;
            totals.push(Totals::default());
        }
        Ok(Self {
            writer,
            snap_length: snap_length as usize,
            totals,
        })
    }

    /// `dropped` counts the interface's drops from the start.
    pub fn add_packet(
        &mut self,
        interface: usize,
        time: u64,
        dropped: u64,
        mut frame: Frame,
    ) -> Result<()> {
        let totals = &mut self.totals[interface];
        totals.packets += 1;
        let direction = if frame.is_sent { OUTBOUND } else { INBOUND };
        let mut options = vec![EnhancedPacketOption::Flags(direction)];
        if let new @ 1.. = totals.note_drops(dropped) {
            options.push(EnhancedPacketOption::DropCount(new));
        }
        frame.bytes.truncate(self.snap_length);
        self.writer.write_pcapng_block(EnhancedPacketBlock {
            interface_id: interface as u32,
            timestamp: Duration::from_nanos(time),
            original_len: frame.length,
            data: frame.bytes.into(),
            options,
        })?;
        Ok(())
    }

    pub fn add_statistics(&mut self, interface: usize, dropped: u64) -> Result<()> {
        let totals = &mut self.totals[interface];
        totals.note_drops(dropped);
        self.writer.write_pcapng_block(InterfaceStatisticsBlock {
            interface_id: interface as u32,
            timestamp: Duration::from_nanos(clock::since_epoch()),
            options: vec![
                InterfaceStatisticsOption::IsbUsrDeliv(totals.packets),
                InterfaceStatisticsOption::IsbIfDrop(totals.dropped),
            ],
        })?;
        Ok(())
    }

    /// What has been added since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self.writer.get_mut())
    }
}
